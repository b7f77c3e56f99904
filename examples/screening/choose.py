"""Stand in for the model: propose a batch around the best candidate so far, or name the winner.

python choose.py batch2.json 0.04 batch1.json     five candidates, 0.04 eV apart
python choose.py - 0 batch1.json batch2.json      the best of these batches
"""

import json
import sys
from pathlib import Path

target, spacing, *batches = sys.argv[1:]
tried = [binding for name in batches for binding in json.loads(Path(name).read_text())]
results = [json.loads(Path(f"results/{binding:+.4f}.json").read_text()) for binding in tried]
best = max(results, key=lambda result: result["rate"], default={"binding": 0.0})
if target == "-":
    print(f"Best of {len(set(tried))}: {best['binding']:+.3f} eV, at {best['rate']} per second")
else:
    batch = [round(best["binding"] + n * float(spacing), 4) for n in range(-2, 3)]
    Path(target).write_text(json.dumps(batch))
    print(f"Proposed {batch}")
