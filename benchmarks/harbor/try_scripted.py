"""Run the example task in Harbor with a scripted model on loopback, and check the result.

Arguments go to `harbor run`. The container shares the host's network, to reach the model.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))

from support.scripted_provider import Reply, ScriptedProvider  # noqa: E402
from support.user import KEY, shell  # noqa: E402

SCRIPT = [
    shell("cat server.py"),
    shell("""sed -i 's/"".join(\\(.*\\))$/sum(map(int, \\1))/' server.py"""),
    shell("nohup python3 server.py > /tmp/server.log 2>&1 & sleep 1"),
    Reply("It adds the numbers now, and the server is running."),
]

jobs = Path(tempfile.mkdtemp(prefix="refold-harbor-"))
(jobs / "network.yaml").write_text("services:\n  main:\n    network_mode: host\n")
environment = os.environ | {
    "PYTHONPATH": str(HERE),
    "DEEPSEEK_API_KEY": KEY,
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
with ScriptedProvider(SCRIPT) as provider:
    options = {
        "--path": HERE / "example",
        "--agent": "refold_agent:Refold",
        "--model": "deepseek/deepseek-flash",
        "--base-url": provider.url,
        "--extra-docker-compose": jobs / "network.yaml",
        "--jobs-dir": jobs,
    }
    arguments = [str(word) for option in options.items() for word in option]
    subprocess.run(["harbor", "run", *arguments, *sys.argv[1:]], env=environment, check=True)
[result] = (json.loads(path.read_bytes()) for path in jobs.glob("*/*/result.json"))
print(f"Results are in {jobs}: {result['verifier_result']}, {result['agent_result']}")
sys.exit(result["verifier_result"] != {"rewards": {"reward": 1.0}})
