"""From `terraform apply` to an answer, with the real roles and a tiny model."""

import io
import json
from contextlib import ExitStack
from fnmatch import fnmatchcase
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx2
import pytest
from openai import OpenAI
from PIL import Image
from standardwebhooks import Webhook

from lensq.infra.s3 import S3Path
from tests.deploy.applied import TOOLS, Applied, SecureRedis
from tests.deploy.aws import Call, allows, recording_moto
from tests.support.batch_driver import jsonl, row
from tests.support.buckets import Bucket
from tests.support.http_mock import MockServer, Reply
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif(not TOOLS, reason=".ci/check-deploy runs these")

API, TASKS, WORKER = SERVICES = "api", "tasks", "worker-main"
WAIT = {"Prefer": "wait=60"}


@pytest.fixture(scope="module")
def aws(tmp_path_factory, tiny):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("MOTO_IAM_LOAD_MANAGED_POLICIES", "true")
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        url, calls = stack.enter_context(recording_moto())
        receiver = stack.enter_context(MockServer({"/": Reply()}))
        settings = {
            "LENSQ_IDLE_SECONDS": "1",
            "LENSQ_RECOVERY_SECONDS": "1",
            "LENSQ_TRUSTED_HOSTS": json.dumps([receiver.host]),
        }
        applied = Applied(url, tmp_path_factory.mktemp("aws") / "terraform", str(tiny), settings)
        applied.calls, applied.receiver = calls, receiver
        yield applied


@pytest.fixture(scope="module")
def day(aws, tmp_path_factory):
    """What came of a day's use. As on ECS, the worker starts only once it is asked for."""
    seen, inbox = SimpleNamespace(), S3Path.parse(aws.outputs["inbox"])
    bucket, hook = Bucket(aws.client("s3"), inbox.bucket), aws.receiver.url + "/"
    Image.new("RGB", (40, 30), "red").save(png := io.BytesIO(), "PNG")
    password = urlsplit(aws.environment_of(API)["LENSQ_REDIS_URL"]).password
    redis = SecureRedis(tmp_path_factory.mktemp("redis"), password)

    def count():
        return aws.service(WORKER)["desiredCount"]

    def start(service):
        is_healthy, port = stack.enter_context(aws.running(service, redis))
        eventually(is_healthy)
        return port

    with ExitStack() as stack:
        stack.callback(redis.process.stop)
        seen.url, seen.counts = f"http://127.0.0.1:{start(API)}", [count()]
        start(TASKS)
        bucket.put("main/in/lensq.json", b"{")
        eventually(lambda: "lensq.error.json" in bucket.keys("main/in/"))
        recipe = {"prompt": "Hi", "detail": "low", "max_tokens": 2, "output": f"{inbox}/out"}
        bucket.put("main/in/lensq.json", recipe)
        bucket.put("main/in/a b.png", png.getvalue())
        bucket.put("main/in/rows.jsonl", jsonl([row(1, max_tokens=2)]))
        seen.counts.append(eventually(count))
        start(WORKER)
        eventually(lambda: len(bucket.answers("main/out/")) == 2)
        seen.answers = bucket.answers("main/out/")

        api = OpenAI(base_url=f"{seen.url}/v1", api_key=aws.outputs["api_keys"]["first"])
        body = row(1, f"{inbox}/in/a b.png", "Hi", max_tokens=2)["body"] | {"webhook_url": hook}
        seen.job = api.post("/jobs", body=body, cast_to=object, options={"headers": WAIT})
        order = {"input_url": f"{inbox}/in/a b.png", "recipe": recipe | {"output": f"{inbox}/more"}}
        batch = api.post("/batches", body=order, cast_to=object)["id"]
        eventually(lambda: api.batches.retrieve(batch).status == "completed")
        [seen.webhook] = eventually(lambda: aws.receiver.received)
        api.files.delete(api.files.create(file=("a.png", png.getvalue()), purpose="vision").id)
        for path in (f"/batches/{batch}", f"/jobs/{seen.job['id']}"):
            api.delete(path, cast_to=object)
        eventually(lambda: count() == 0)
        seen.counts.append(count())
        seen.paths = [*httpx2.get(f"{seen.url}/openapi.json", trust_env=False).json()["paths"]]
    return seen


def test_an_image_in_the_inbox_starts_a_worker_that_answers_it_and_is_stopped(day):
    assert day.counts == [0, 1, 0]
    assert day.answers["a b.png"]["error"] is None
    assert isinstance(day.answers["a b.png"]["text"], str)
    assert day.answers["rows.jsonl"]["request_counts"]["completed"] == 1


def test_the_key_and_the_webhook_secret_in_the_outputs_work(aws, day):
    assert day.job["status"] == "completed"
    event = Webhook(aws.outputs["webhook_secret"]).verify(day.webhook.body, day.webhook.headers)
    assert event["data"]["id"] == day.job["id"]


@pytest.mark.parametrize("service", SERVICES)
def test_a_role_may_make_every_call_that_it_made_and_has_no_action_to_spare(aws, day, service):
    policy = aws.policy_of(aws.task_of(service)["taskRoleArn"])
    made = {call for caller, call in aws.calls if caller == service}
    assert [call for call in made if not allows(policy, call)] == []
    granted = {action for statement in policy["Statement"] for action in statement["Action"]}
    assert granted - {call.action for call in made} <= {"s3:AbortMultipartUpload"}


def test_a_role_may_not_do_what_only_another_needs(aws, day):
    api, tasks, worker = (aws.policy_of(aws.task_of(x)["taskRoleArn"]) for x in SERVICES)
    inbox = f"arn:aws:s3:::{S3Path.parse(aws.outputs['inbox']).bucket}"
    store = aws.environment_of(API)["LENSQ_STORE"].replace("s3://", "arn:aws:s3:::")
    only_tasks = {call for _, call in aws.calls if not call.action.startswith("s3:")}
    for call in [*only_tasks, Call("s3:PutObject", f"{inbox}/main/out/a.json")]:
        assert [allows(policy, call) for policy in (api, tasks, worker)] == [False, True, False]
    assert not allows(worker, Call("s3:PutObject", f"{store}/open/main/job_1"))
    assert not allows(worker, Call("s3:DeleteObject", f"{store}/results/main/job_1"))
    assert not allows(tasks, Call("s3:DeleteObject", f"{inbox}/main/in/a.png"))
    assert not allows(tasks, Call("s3:GetObject", f"{inbox}/main-private/a.png"))
    assert not allows(tasks, Call("ecs:UpdateService", aws.service(API)["serviceArn"]))


def test_a_secret_reaches_only_the_role_that_needs_it_and_no_task_definition(aws):
    key, secret = aws.outputs["api_keys"]["first"], aws.outputs["webhook_secret"]
    password = urlsplit(aws.environment_of(API)["LENSQ_REDIS_URL"]).password
    for service, needed in {API: [key], TASKS: [secret], WORKER: []}.items():
        task, environment = aws.task_of(service), str(aws.environment_of(service))
        assert [x for x in (key, secret) if x in environment] == needed
        assert [x for x in (key, secret, password) if x in str(task)] == []
        policy = aws.policy_of(task["executionRoleArn"])
        [may_read] = (x for x in policy["Statement"] if "secretsmanager" in x["Action"][0])
        named = (x["valueFrom"] for x in task["containerDefinitions"][0]["secrets"])
        assert {*may_read["Resource"]} == {x.partition(":::")[0] for x in named}


def test_the_load_balancer_passes_every_route_but_the_metrics(aws, day):
    balancers = aws.client("elbv2")
    [balancer] = balancers.describe_load_balancers()["LoadBalancers"]
    arn = balancer["LoadBalancerArn"]
    [listener] = balancers.describe_listeners(LoadBalancerArn=arn)["Listeners"]
    rules = balancers.describe_rules(ListenerArn=listener["ListenerArn"])["Rules"]
    conditions = (x for rule in rules for x in rule["Conditions"])
    public = [x for condition in conditions for x in condition["PathPatternConfig"]["Values"]]
    paths = {*day.paths, "/", "/page/a.js", "/metrics"}
    assert {x for x in paths if not any(fnmatchcase(x, y) for y in public)} == {"/metrics"}


def test_the_alarm_reads_the_metric_that_the_tasks_report(aws, day):
    cloudwatch = aws.client("cloudwatch")
    [alarm] = cloudwatch.describe_alarms(AlarmNames=["lensq-oldest-job-main"])["MetricAlarms"]
    metric = {name: alarm[name] for name in ("Namespace", "MetricName", "Dimensions")}
    assert metric in cloudwatch.list_metrics(Namespace=alarm["Namespace"])["Metrics"]
