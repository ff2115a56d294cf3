"""Attention that stores no scores: one kernel for the result, and two for the gradients, with no atomics.

A workgroup owns 64 rows of one side, queries or keys, and walks the other side 64 rows at a time. Thread (`x`, `y`)
holds the scores of its own rows `y + 16 i` against the other rows `x + 16 j`, as lane `j` of vector `i`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from ..driver.runtime import Runtime
from . import pointwise, shader
from .pointwise import Formula

_WIDEST, _SHARED_BYTES, _BINDINGS = 128, 30208, 10  # a head, and what the kernels need for it
_LONGEST = 2**17  # beyond it dropout's draws would repeat, and a software adapter would cut the loops off
_SIDE = 64
_OF_KEYS = ("k", "v")
_OVER_KEYS = "for (var left = 0; left < min(keys, top + 64 + ahead); left += 64)"
# The 16 random bits of a score. One draw serves four keys that lie 16 apart, which is how every kernel holds them.
_DRAW = """let bits = random_words(u32(query) * ((u32(keys) + 63u) / 64u * 16u) + u32(key) / 64u * 16u + u32(key) % 16u,
    seed + Long(0u, u32(matrix)));
  let draws = vec4(bits.x & 0xffffu, bits.x >> 16u, bits.y & 0xffffu, bits.y >> 16u);"""


class Options(NamedTuple):
    scale: float
    causal: bool
    dropout: float

    @property
    def threshold(self) -> int:
        """The draws below it are dropped."""
        return min(round(self.dropout * 2**16), 2**16 - 1)

    @property
    def boost(self) -> float:
        return 2**16 / (2**16 - self.threshold)


class _Form(NamedTuple):
    body: Callable[["_Form"], str]
    names: tuple[str, ...]  # of the settings
    written: tuple[tuple[str, torch.dtype], ...]
    read: tuple[tuple[str, torch.dtype], ...]
    spans: tuple[int, int]  # how many times 64 columns the keys and the values take

    def has(self, name: str) -> bool:
        return name in dict(self.read)

    def settings(self) -> str:
        floats = "let scale = bitcast<f32>(scale_bits); let boost = bitcast<f32>(boost_bits);"
        return shader.named(self.names) + floats


def _each(statement: str, count: int = 4) -> str:
    return "".join(statement.replace("#", str(i)) for i in range(count))


def _sixteen(statements: str) -> str:
    return "".join(f"{{ const k = {k}; {statements} }}\n" for k in range(16))


def _four(value: str) -> str:
    return f"vec4({', '.join(value.replace('$', str(j)) for j in range(4))})"


def _scores(name: str, own: str, other: str) -> str:
    """Declare `NAME0` to `NAME3`: the products of the rows of two tensors."""
    multiply = "let a = own_tile[k][y]; let b = other_tile[k][x];" + _each(f"{name}# = fma(vec4(a[#]), b, {name}#);")
    return f"""{_each(f"var {name}# = vec4(0.0);")}
      for (var depth = 0; depth < {own}_width; depth += 16) {{
        let own = {_four(f"get_{own}(batch, head, top + y + 16 * $, depth + x)")};
        let other = {_four(f"get_{other}(batch, head, left + y + 16 * $, depth + x)")};
        workgroupBarrier(); own_tile[x][y] = own; other_tile[x][y] = other; workgroupBarrier();
        {_sixteen(multiply)}
      }}\n"""


def _accumulate(name: str, weights: str, other: str, span: int) -> str:
    """Add the product of the `weights` and the other side's rows to `NAME{i}{w}`, whose columns start at 64 w."""
    spans = range(span)
    fetch = "".join(
        f"let next{w} = {_four(f'get_{other}(batch, head, left + 16 * lap + y, {64 * w} + x + 16 * $)')};"
        for w in spans
    )
    multiply = "let a = weights[lap][k][y];" + "".join(
        f"let b{w} = other_tile[k][{16 * w} + x];" + _each(f"{name}#{w} = fma(vec4(a[#]), b{w}, {name}#{w});")
        for w in spans
    )
    return f"""workgroupBarrier(); {_each(f"weights[#][x][y] = {_four(f'{weights}$[#]')};")}
      for (var lap = 0; lap < 4; lap++) {{
        {fetch} workgroupBarrier(); {_each("other_tile[y][16 * # + x] = next#;", span)} workgroupBarrier();
        {_sixteen(multiply)}
      }}\n"""


def _across(name: str, start: str, join: str) -> str:
    """Join a vector, which has a lane for each own row, over the 16 threads that hold those rows."""
    steps = _sixteen(f"{name} = {join.format(name, 'own_tile[k][y]')};")
    return f"workgroupBarrier(); own_tile[x][y] = {name}; workgroupBarrier(); {name} = {start}; {steps}"


def _zeros(name: str, span: int) -> str:
    return "".join(_each(f"var {name}#{w} = vec4(0.0);") for w in range(span))


def _store(name: str, factor: str, span: int, target: str = "") -> str:
    return "".join(
        _each(f"put_{target or name}(matrix, top + y + 16 * #, {64 * w + 16 * j} + x, {name}#{w}[{j}] * {factor});")
        for w in range(span)
        for j in range(4)
    )


def _logits(form: _Form, owns_keys: bool) -> str:
    """Declare `s0` to `s3`, scaled and masked, and `kept0` to `kept3`, which dropout multiplies their weights by."""
    own, other = "top + y + 16 * #", "left + x + 16 * $"
    query, key = (other, own) if owns_keys else (own, other)
    text = _scores("s", *("kq" if owns_keys else "qk"))
    text += _each(f"s# = {_four(f'logit(batch, head, {query}, {key}, s#[$])')};")
    if not form.has("seed"):
        return text + _each("let kept# = 1.0;")
    if not owns_keys:
        return text + _each("let kept# = keeps(matrix, top + y + 16 * #, left + x);")
    return (
        text
        + _each("let column# = keeps(matrix, left + x + 16 * #, top + y);")
        + _each(f"let kept# = {_four('column$[#]')};")
    )


def _forward(form: _Form) -> str:
    """The statistics are each row's largest logit and the inverse of its total. Their logarithmic sum would round."""
    span, saves = form.spans[1], ""
    if len(form.written) > 1:
        saves = _store("out", "inverse[#]", span, "copy")
        saves += _each("put_stats(matrix, top + y + 16 * #, x, select(base_of(best[#]), inverse[#], x == 1));")
    return f"""{_zeros("out", span)} var best = vec4(-inf()); var total = vec4(0.0);
      {_OVER_KEYS} {{
        {_logits(form, False)}
        var peak = {_four("max(max(s$.x, s$.y), max(s$.z, s$.w))")}; {_across("peak", "best", "max({}, {})")}
        let base = {_four("base_of(peak[$])")}; let fade = weigh(best - base); best = peak;
        {_each("s# = weigh(s# - base[#]);")}
        total = total * fade + {_four("dot(s$, vec4(1.0))")};
        {_each("s# *= kept#;")} {"".join(_each(f"out#{w} *= fade[#];") for w in range(span))}
        {_accumulate("out", "s", "v", span)}
      }}
      {_across("total", "vec4(0.0)", "{} + {}")}
      let inverse = {_four("select(1.0 / total[$], 0.0, magnitude(total[$]) == 0u)")};
      {_store("out", "inverse[#]", span)} {saves}"""


def _slopes(form: _Form, owns_keys: bool) -> str:
    """Turn `s0` to `s3` into the weights, and declare `d0` to `d3`: the gradients of the logits."""
    rows, lane = ("left + x + 16 * $", "") if owns_keys else ("top + y + 16 * $", "[#]")
    return f"""{_logits(form, owns_keys)}
      let base = {_four(f"get_stats(batch, head, {rows}, 0)")};
      let inverse = {_four(f"get_stats(batch, head, {rows}, 1)")};
      {_each(f"s# = weigh(s# - base{lane}) * inverse{lane};")}
      {_scores("d", *(("v", "grad") if owns_keys else ("grad", "v")))}
      let mean = {_four(f"get_mean(batch, head, {rows}, 0)")};
      {_each(f"d# = s# * (d# * kept# - mean{lane});")}"""


def _query_gradient(form: _Form) -> str:
    span = form.spans[0]
    return f"""{_zeros("dq", span)}
      {_OVER_KEYS} {{ {_slopes(form, False)} {_accumulate("dq", "d", "k", span)} }}
      {_store("dq", "scale", span)}"""


def _key_gradients(form: _Form) -> str:
    of_keys, of_values = form.spans
    return f"""{_zeros("dk", of_keys)} {_zeros("dv", of_values)}
      for (var left = max(top - ahead, 0); left < queries; left += 64) {{
        {_slopes(form, True)} {_each("s# *= kept#;")}
        {_accumulate("dv", "s", "grad", of_values)} {_accumulate("dk", "d", "q", of_keys)}
      }}
      {_store("dk", "scale", of_keys)} {_store("dv", "1.0", of_values)}"""


def _functions(form: _Form, writable: tuple[bool, ...]) -> str:
    text, settings = "", form.settings()
    for slot, (name, dtype) in enumerate(form.written):
        text += shader.sink(slot, name, dtype, "f")
        text += f"""fn put_{name}(matrix: i32, row: i32, column: i32, value: f32) {{ {settings}
          let at = (matrix * owned + row) * {name}_width + column;
          if (row < owned) & (column < {name}_width) {{ store_{name}(u32(at), value); }}
        }}\n"""
    for slot, (name, dtype) in enumerate(form.read, len(form.written)):
        text += shader.source(slot, name, dtype, "i" if name == "seed" else "f", writable[slot])
        if name == "seed":
            text += f"""fn keeps(matrix: i32, query: i32, key: i32) -> vec4<f32> {{ {settings}
              let seed = load_seed(0u); {_DRAW} return select(vec4(0.0), vec4(boost), draws >= vec4(u32(threshold)));
            }}\n"""
            continue
        rows, head = ("keys", "head / share") if name in _OF_KEYS else ("queries", "head")
        text += f"""fn get_{name}(batch: i32, head: i32, row: i32, column: i32) -> f32 {{ {settings}
          let inside = (row < {rows}) & (column < {name}_width);
          let at = {name}_start + batch * {name}_0 + {head} * {name}_1 + row * {name}_2 + column * {name}_3;
          return select(0.0, load_{name}(u32(select(0, at, inside))), inside);
        }}\n"""
    mask = "get_mask(batch, head, query, key)" if form.has("mask") else "0.0"
    mask = f"select(-inf(), 0.0, {mask} != 0.0)" if dict(form.read).get("mask") == torch.bool else mask
    # A driver's exp loses accuracy as its argument falls, but more slowly than the weight does.
    return f"""{text}
      fn logit(batch: i32, head: i32, query: i32, key: i32, score: f32) -> f32 {{ {settings}
        return select(-inf(), score * scale + {mask}, (query < queries) & (key < keys) & (key <= query + ahead));
      }}
      fn base_of(peak: f32) -> f32 {{ return select(peak, 0.0, is_inf(peak) & sign_bit(peak)); }}
      fn weigh(x: vec4<f32>) -> vec4<f32> {{
        return {_four("select(select(exp(x[$]), 0.0, x[$] < -87.0), x[$], is_nan(x[$]))")};
      }}\n"""


def _generate(form: _Form, writable: tuple[bool, ...]) -> str:
    memory = shader.grid("own_tile", 16, 16) + shader.grid("other_tile", 16, 16 * max(form.spans))
    memory += "var<workgroup> weights: array<array<array<vec4<f32>, 17>, 16>, 4>;"
    return shader.program(
        _functions(form, writable) + memory,
        f"""{form.settings()}
        let x = i32(thread % 16u); let y = i32(thread / 16u); let tiles = (owned + 63) / 64;
        let matrix = i32(group) / tiles; let batch = matrix / heads; let head = matrix % heads;
        if matrix >= matrices {{ return; }}
        let top = i32(group) % tiles * 64;
        {form.body(form)}""",
    )


def _run(
    body: Callable[[_Form], str],
    written: Mapping[str, torch.Tensor],
    given: Mapping[str, torch.Tensor | None],
    options: Options,
) -> None:
    read = {name: t for name, t in given.items() if t is not None}
    q, k, v = read["q"], read["k"], read["v"]
    batches, heads, owned, _ = next(iter(written.values())).shape
    scale_bits, boost_bits = (shader.scalar_words(number, "f")[0] for number in (options.scale, options.boost))
    settings = {
        "matrices": batches * heads,
        "heads": heads,
        "share": heads // k.shape[1],
        "owned": owned,
        "queries": q.shape[2],
        "keys": k.shape[2],
        "scale_bits": scale_bits,
        "boost_bits": boost_bits,
        "threshold": options.threshold,
        "ahead": 0 if options.causal else k.shape[2],  # This is how far a query sees.
    }
    settings |= {f"{name}_width": t.shape[3] for name, t in written.items()}
    for name, t in read.items():
        if name != "seed":
            settings |= {f"{name}_width": t.shape[3], f"{name}_start": int(t.storage_offset())}
            settings |= {f"{name}_{dim}": step for dim, step in enumerate(t.stride())}
    types = (tuple((name, t.dtype) for name, t in side.items()) for side in (written, read))
    spans = layout.cdiv(k.shape[3], _SIDE), layout.cdiv(v.shape[3], _SIDE)
    form = _Form(body, tuple(settings), next(types), next(types), spans)
    groups = batches * heads * layout.cdiv(owned, _SIDE)
    shader.run(_generate, form, [*written.values()], [*read.values()], [*settings.values()], groups)


def suits(owner: Runtime, width: int, length: int) -> bool:
    fits = owner.shared_bytes >= _SHARED_BYTES and owner.most_bindings >= _BINDINGS
    return fits and width <= _WIDEST and length <= _LONGEST


def forward(options: Options, for_backward: bool, **inputs: Any) -> Sequence[torch.Tensor]:
    """The result, and if asked a float32 copy and the statistics. The copy leaves the caller free to change the result.

    The inputs are `q`, `k`, `v`, and perhaps a `mask` of full size and a `seed`.
    """
    q, v = inputs["q"], inputs["v"]
    written = {"out": tensors.empty(q.device, (*q.shape[:3], v.shape[3]), q.dtype)}
    for name, width in {"copy": v.shape[3], "stats": 2}.items() if for_backward else ():
        written[name] = tensors.empty(q.device, (*q.shape[:3], width), torch.float32)
    _run(_forward, written, inputs, options)
    return [*written.values()]


def backward(options: Options, of_keys: bool, **inputs: Any) -> Sequence[torch.Tensor]:
    """The gradients of `k` and `v` for each of the queries' heads, or else that of `q`.

    The inputs are the forward's, its `stats`, the `grad` of its result, and the `mean`: that times the result, summed.
    """
    q, written = inputs["q"], {}
    for name in _OF_KEYS if of_keys else ("q",):
        t = inputs[name]
        dtype = t.dtype if t.shape[1] == q.shape[1] else torch.float32  # Shared heads are still to be summed.
        written[f"d{name}"] = tensors.empty(q.device, (*q.shape[:2], *t.shape[2:]), dtype)
    _run(_key_gradients if of_keys else _query_gradient, written, inputs, options)
    return [*written.values()]


def kept(options: Options, seed: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """What the kernels multiply the weights by, for scores of this `shape`."""
    code = f"""let keys = n1; let key = i32(i) % keys; let query = i32(i) / keys % n0; let matrix = i32(i) / keys / n0;
      let seed = a; {_DRAW} return select(0.0, b, draws[key / 16 % 4] >= u32(n2));"""
    out, settings = tensors.empty(seed.device, shape, torch.float32), (*shape[2:], options.threshold)
    return pointwise.into(out, Formula(code, "if", "f"), seed, options.boost, settings=settings)
