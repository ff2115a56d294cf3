"""Make a record of `hwsel tune` the package's table for its architecture: python -m benchmarks.table RECORD"""

import json
import sys
from pathlib import Path

from hwsel_kernels import tuning


def main(file: str) -> None:
    record = json.loads(Path(file).read_bytes())
    table = Path(tuning.__file__).with_name("tables") / f"{record['card'].split(', ')[-2]}.json"
    # Cards of that architecture whose speeds are far from this one's.
    record["except"] = json.loads(table.read_bytes())["except"] if table.exists() else []
    kinds = [f'"{kind}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n]" for kind, rows in record["tiles"].items()]
    fields = [f'"{name}": {json.dumps(value)}' for name, value in record.items() if name != "tiles"]
    table.write_text("{\n" + ",\n".join([*fields, '"tiles": {\n' + ",\n".join(kinds)]) + "\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
