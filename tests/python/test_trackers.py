"""The real W&B, MLflow and Hydra, in scripts that know nothing of ddpl, through a crash and a new run."""

import re

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_TRACKING_URI": "mlruns",
}
SCRIPT = """
    import hydra, mlflow, os, time, wandb

    @hydra.main(version_base=None)
    def main(config):
        attempt = os.environ["DDPL_RUN_NUMBER"] + os.environ["TORCHELASTIC_RESTART_COUNT"]
        ids = []
        for _ in range(2):
            with wandb.init(project="p", config={"attempt": "11"}) as run:
                if attempt != "10":
                    run.config.update({"attempt": attempt})
                ids.append(run.id)
        with mlflow.start_run() as run:
            mlflow.log_param("one", attempt)
            mlflow.log_params({"two": attempt[0], "same": 1})
            mlflow.log_metric("attempt", int(attempt))
        history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "attempt")
        print("ids", *ids, run.info.run_id, hydra.core.hydra_config.HydraConfig.get().runtime.output_dir)
        print("history", len(history))
        print("params", sorted(mlflow.get_run(run.info.run_id).data.params.items()))
        assert attempt != "10"

    main()
"""


def test_a_job_stays_one_run_and_another_job_is_another(desk):
    desk.write(SCRIPT)
    output = desk.run("--max-restarts=1 main.py", **OFFLINE) + desk.run(**OFFLINE)
    [ids] = set(re.findall(r"\] ids (.*)", output))
    assert (len(set(ids.split())), re.findall(r"\] history (.*)", output)) == (4, ["1", "2", "3"])
    assert len([*desk.home.glob("outputs/*/*")]) == 1
    params = {"one": "10", "one.changed-001": "11", "one.changed-002": "20", "same": "1"}
    assert f"params {[*(params | {'two': '1', 'two.changed-001': '2'}).items()]}" in output

    other = desk.run("--run-dir=other main.py", code=1, WANDB_RUN_ID="mine", **OFFLINE)
    others = re.search(r"\] ids (.*)", other)[1].split()
    assert (others[0], set(others) & set(ids.split())) == ("mine", set())


def test_programs_one_after_another_keep_their_own_directories(desk):
    desk.write("import hydra, os\nhydra.main(version_base=None)(lambda _: None)()")
    desk.write("for seed in $SEEDS; do $PYTHON_EXEC main.py +seed=$seed $@; done", "loop.sh")
    desk.run("--on-resume=+resumed=1 sh loop.sh", SEEDS="1 2 2")
    desk.write("state", "run/last.pt")
    desk.run("--on-resume=+resumed=1 sh loop.sh", SEEDS="2")
    overrides = [
        path.read_text().split()[1::2] for path in sorted(desk.home.glob("outputs/*/*/*/overrides.yaml"))
    ]
    assert overrides == [["+seed=1"], ["+seed=2", "+resumed=1"], ["+seed=2"]]
