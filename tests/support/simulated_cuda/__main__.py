"""Reads the arguments of a `trial` from each line of JSON, and prints its report as one.

echo '{"model": "Qwen3-VL-8B", "card": 24}' | python -m tests.support.simulated_cuda
"""

import json
import sys

from tests.support.simulated_cuda.trial import trial

for line in sys.stdin:
    print(json.dumps(trial(**json.loads(line))), flush=True)
