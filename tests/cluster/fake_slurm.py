"""The program behind the `fake` fixture's commands."""

import json
import sys
from pathlib import Path

program, arguments = Path(sys.argv[1]), sys.argv[2:]
path = program.with_name("state.json")
state = json.loads(path.read_text())
options = dict(argument[2:].partition("=")[::2] for argument in arguments if argument.startswith("--"))

if program.name == "sinfo":
    print(state["sinfo"])
elif program.name == "scontrol":
    print(f"MaxArraySize            = {state['size']}")
elif program.name == "sbatch":
    if len(state["jobs"]) >= state["limit"]:
        sys.exit("sbatch: error: QOSMaxSubmitJobPerUserLimit")
    tasks = int(options["array"].partition("%")[0].partition("-")[2]) + 1
    state["jobs"].append({"options": options, "script": sys.stdin.read(), "states": ["PENDING"] * tasks})
    print(f"{len(state['jobs'])};cluster")
elif program.name == "scancel":
    for job, index in (argument.split("_") for argument in arguments if argument[0] != "-"):
        state["jobs"][int(job) - 1]["states"][int(index)] = "CANCELLED"
else:
    for number, job in enumerate(state["jobs"], 1):
        if (name := job["options"]["job-name"]) in options["name"].split(","):
            for index, task in enumerate(job["states"]):
                print(f"{name}|{number}|{index}|{task}|{'Priority' if task == 'PENDING' else 'None'}")
path.write_text(json.dumps(state))
