"""Requests made up from our own OpenAPI document. No worker or task takes them further."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

pytestmark = pytest.mark.slow

EXAMPLES = 12  # of each operation and mode


def test_no_request_gets_a_5xx(api, monkeypatch):
    """A chat completion would wait for a worker, so jobs expire at once."""
    api.server._app.state.services.settings.deadline_seconds = 0.001
    file = api.post("/v1/files", data={"purpose": "batch"}, files={"file": b"x"}).json()["id"]
    batch = api.post("/v1/batches", json={"input_file_id": file}).json()["id"]
    job = api.post("/v1/jobs", json={"messages": [{"role": "user", "content": "Hi"}]}).json()["id"]
    known, statuses = {"file_id": file, "batch_id": batch, "job_id": job}, set()

    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(data=st.data(), exists=st.booleans())
    def call(cases, data, exists):
        case = data.draw(cases)
        if exists and case.method.upper() != "DELETE" and isinstance(case.path_parameters, dict):
            case.path_parameters |= {
                x: known[x] for x in known.keys() & case.path_parameters.keys()
            }
        answer = case.call(base_url=str(api.base_url), headers={"Authorization": "Bearer acme-key"})
        statuses.add(answer.status_code)
        assert answer.status_code < 500 or "job_expired" in answer.text, case

    for found in schemathesis.openapi.from_dict(
        api.get("/openapi.json").json()
    ).get_all_operations():
        operation = found.ok()
        modes = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]
        call(st.one_of(modes))
    assert {200, 202, 400, 404} <= statuses
