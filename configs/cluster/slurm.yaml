# What `advattack submit` asks of SLURM for each task. `auto` stays within what the partition offers.
partition: null     # the cluster's default
account: null
gpus: auto          # 0, 1 or a type, as in "a100:1"; auto is 1 where the partition has GPUs
cpus: auto          # 4
memory: auto        # 16G
time: auto          # "4:00:00"; a task that needs longer saves its work and requeues itself
runs_per_task: auto # enough to fill the device
max_running: null   # a limit on the tasks that run at once
setup: []           # shell lines that each task runs first, as in "module load cuda"
options: []         # more options of sbatch, as in "--qos=long"
python: null        # the interpreter that submits
