"""A package that registers a backend with torch, as torch-tpu and torch_npu do. Its devices compute in host memory.

test_outside.py installs it under a name. As `tpu` it does as torch-tpu does, and takes one device on first use.
"""

import os
import types
import warnings

kept = []  # No memory is ever freed.


def register(name):
    import torch
    from torch.utils import _pytree, backend_registration

    from torch_hwsel._torch_private import privateuse

    module = types.ModuleType(f"torch.{name}")
    module.taken, module.current, module.waits = None, 0, []
    facts = {"is_available": True, "device_count": 3, "_is_in_bad_fork": False, "manual_seed_all": None}
    facts |= {"get_amp_supported_dtype": [torch.bfloat16]}
    if os.environ.get("STAND_IN_ABSENT"):
        facts |= {"is_available": False, "device_count": 0}
    vars(module).update({key: lambda *args, fact=fact: fact for key, fact in facts.items()})
    module.is_initialized = lambda: module.taken is not None
    module.current_device = lambda: module.current
    module.set_device = lambda device: setattr(module, "current", torch.device(device).index)
    module.synchronize = lambda index=None: module.waits.append(index)
    module.get_device_properties = lambda index: types.SimpleNamespace(name="Quux 9", total_memory=8 << 30)
    module.mem_get_info = lambda index: ({0: 1 << 30, 1: 7 << 30}[index], 8 << 30)  # The third's reading fails.
    backend_registration._setup_privateuseone_for_python_backend(name, module)

    def on_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        memory = value.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
        return torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())

    def run(op, *args, **kwargs):
        if module.taken is None:
            mask = os.environ.get("TPU_VISIBLE_DEVICES", "")
            module.taken = int(mask) if mask.isdigit() else 0
        given, layout = _pytree.tree_flatten((args, kwargs))
        places = [getattr(value, "device", value) for value in given]
        index = next(place.index or 0 for place in places if isinstance(place, torch.device) and place.type == name)
        assert name != "tpu" or index == 0, "a process uses only one device"
        args, kwargs = _pytree.tree_unflatten(hosted := [*map(on_host, given)], layout)
        originals = dict(zip(map(id, hosted), given, strict=True))

        def on_device(result):
            kept.append(result)
            if id(result) in originals:
                return originals[id(result)]
            description = privateuse.describe(index, result.shape, result.stride(), result.dtype)
            return privateuse.tensor_at(result.data_ptr(), description)

        result = args[1].copy_(args[0]) if op is torch.ops.aten._copy_from.default else op(*args, **kwargs)
        return _pytree.tree_map_only(torch.Tensor, on_device, result)

    kept.extend(libraries := [torch.library.Library(space, "IMPL") for space in ("aten", "_")])
    libraries[1].fallback(run, "PrivateUse1")
    for view in ("as_strided", "view", "_reshape_alias"):
        kernel = torch.library.get_kernel(f"aten::{view}", "CPU")
        libraries[0].impl(view, kernel.call_boxed, "PrivateUse1", with_keyset=True)
    if name == "tpu":
        # torch-tpu refuses calls of its own module that torch.accelerator has, and answers those in C++.
        torch.accelerator.synchronize, module.synchronize, module.device_count = module.synchronize, None, None
        module.is_initialized = lambda: warnings.warn("experimental", stacklevel=2) or module.taken is not None
        torch.accelerator.max_memory_allocated, torch.accelerator.empty_cache = lambda index: 512, lambda: None
        torch.distributed.Backend.register_backend("tpu_dist", torch.distributed.ProcessGroupGloo, devices=["tpu"])
