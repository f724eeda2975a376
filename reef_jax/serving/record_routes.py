"""Reports, what became of a receipt, deletion, and the status."""

import shutil
import uuid
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import Field

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import ConflictError, NotFoundError
from reef_jax.core.fates import Fate
from reef_jax.serving.bodies import Body, JsonBody, checked
from reef_jax.serving.service import Service, header, scenario_name, service_of
from reef_jax.store.records import Record
from reef_jax.store.scenarios import Scenario

router = APIRouter(prefix="/reef")


RecordId = Annotated[str, Field(pattern=r"\S", max_length=256)]


class ChangeRequest(Body):
    request: Annotated[str, Field(pattern=r"\S", max_length=20_000)]
    agent_record_id: RecordId | None = None


class Report(Body):
    score: float | None = None
    feedback: str | dict[str, Any] | None = None
    references: Annotated[list[str], Field(max_length=10_000)] = []
    metadata: dict[str, Any] = {}
    agent_record_id: RecordId | None = None


@router.post("/report")
def report(request: Request, body: JsonBody) -> Json:
    return _store(request, checked(Report, body).model_dump())


@router.post("/harness/requests")
def request_change(request: Request, body: JsonBody) -> Json:
    service, content = service_of(request), checked(ChangeRequest, body).model_dump()
    config = service.config
    if not service.learner or config.recipe != "reefine" or config.search.trigger == "auto":
        raise ConflictError("Requests need recipe=reefine, with search.trigger=hybrid or manual.")
    return _store(request, content)


def _store(request: Request, content: Json) -> Json:
    service, name = service_of(request), scenario_name(request, is_required=True)
    report_id = content.pop("agent_record_id") or uuid.uuid4().hex
    service.scenario_to_write(request, name)
    is_wanted = "request" in content or (service.takes("report") and _is_evidence(service, content))
    with service.faults.watching("Storing a record"):
        fate = Fate.REPORTED if is_wanted else Fate.RECORDED
        service.records.add_report(name, report_id, content, fate)
    if service.learner:
        service.learner.notify()
    return {"agent_record_id": report_id, "scenario": name, "request_type": "report"}


def _is_evidence(service: Service, report: Json) -> bool:
    training = report["metadata"].get("training")
    is_barred = isinstance(training, dict) and training.get("eligible") is False
    return (
        bool(report["references"]) and not is_barred and service.config.search.trigger != "manual"
    )


def _record(request: Request, record_id: str) -> Record:
    """A receipt is unique. The header tells apart reports whose ids their senders chose."""
    scenario = header(request, "x-reef-scenario") or None
    if record := service_of(request).records.find(record_id, scenario):
        return record
    raise NotFoundError(f"There is no record {record_id!r:.80}.")


@router.get("/receipts/{record_id:path}")
def explain(request: Request, record_id: str) -> Json:
    return service_of(request).records.explain(_record(request, record_id))


@router.delete("/receipts/{record_id:path}")
def delete(request: Request, record_id: str) -> Json:
    record = _record(request, record_id)
    deleted = service_of(request).records.delete(scenario=record.scenario, record_id=record.id)
    return {"deleted": deleted}


@router.delete("/scenarios/{scenario:path}/records")
def delete_all(request: Request) -> Json:
    service = service_of(request)
    scenario = service.scenarios.get(scenario_name(request, is_required=True))
    return {"deleted": service.records.delete(scenario=scenario.name)}


@router.get("/status")
def status(request: Request) -> Json:
    service = service_of(request)
    server = service.config.server
    return {
        "error": service.faults.summary(),
        "last_drain_at": service.learner and service.learner.last_drain_at,
        "preload_errors": {},
        "scenarios": {s.name: _scenario_status(service, s) for s in service.scenarios.all()},
        "serving": {
            "recipe": service.config.recipe if service.learner else "none",
            "requests": service.in_flight,
            "context": service.context,
            **{key: server[key] for key in ("max_requests", "max_body_bytes", "max_scenarios")},
        },
    }


def _scenario_status(service: Service, scenario: Scenario) -> Json:
    counts = service.records.counts(scenario.name)
    head, last = scenario.head.release, scenario.last_training
    learning = (
        service.learner.recipe.describe(scenario.name, counts)
        if service.learner
        else {"idle": True}
    )
    return {
        "scenario_step": head.version,
        "last_committed_step": last
        and {"step": last.step, "recorded_at": last.recorded_at, "metrics": last.evidence},
        "current_runtime_load_id": head.id,
        "batch_ready": learning.pop("batch_ready", False),
        "processor": {
            **learning,
            "records": counts,
            "waiting_reports": service.records.waiting_reports(scenario.name),
        },
        "inference_admission": {"open": service.in_flight < service.config.server.max_requests},
        "checkpoint_storage": {"free_bytes": shutil.disk_usage(service.run.path).free},
    }
