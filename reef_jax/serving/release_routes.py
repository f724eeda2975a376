"""Scenarios, their releases and their harness files.

reef-client 0.3.1 calls a release's id its `artifact_version`, so both names are sent and read.
"""

from typing import Literal

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from reef_jax.core.endpoint import Json
from reef_jax.core.errors import NotFoundError
from reef_jax.core.releases import Release, content_id
from reef_jax.serving.bodies import Body, JsonBody, checked
from reef_jax.serving.service import RELEASE_HEADERS, scenario_name, service_of
from reef_jax.store.scenarios import Scenario
from reef_jax.store.trees import open_tree

router = APIRouter(prefix="/reef")


class NewScenario(Body):
    name: str
    release_id: str | None = None


class Target(Body):
    release_id: str


def _names(release: Release) -> Json:
    return {
        "scenario": release.scenario,
        "release_id": release.id,
        "content_id": content_id(release.weights, release.files),
    }


def _manifest(release: Release) -> Json:
    return _names(release) | {
        "artifact_version": release.id,
        "parent_release_id": release.parent,
        "parent_artifact_version": release.parent,
    }


def _rows(scenario: Scenario) -> list[Json]:
    """Oldest first."""
    releases, rows, consumed = scenario.history.all(), [], 0
    head = [release for release in releases if not release.pending][-1]
    for release in releases:
        is_stored = scenario.history.is_restorable(release)
        consumed += len(release.receipts)
        row = _manifest(release) | {
            "content_kind": "saved_artifact",
            "checkpoint": is_stored,
            "restorable": is_stored,
            "current": release is head,
            "pending": release.pending,
            "recorded_at": None if release.operation == "creation" else release.recorded_at,
            "operation": release.operation,
            "record_progress": {"consumed": consumed},
            "receipts": release.receipts,
        }
        if release.operation == "training":
            row["metrics"] = release.evidence
        elif release.operation != "creation":
            row["rollback_target_release_id"] = release.evidence["from"]
        rows.append(row)
    return rows


def _scenario(request: Request) -> Scenario:
    return service_of(request).scenarios.get(scenario_name(request, is_required=True))


@router.post("/scenarios")
def create_scenario(request: Request, body: JsonBody) -> Response:
    asked = checked(NewScenario, body)
    scenario, is_new = service_of(request).scenarios.ensure(asked.name.strip(), asked.release_id)
    return JSONResponse(_names(scenario.head.release), 201 if is_new else 200)


@router.get("/scenarios")
def list_scenarios(request: Request) -> Json:
    heads = [scenario.head.release for scenario in service_of(request).scenarios.all()]
    return {"scenarios": [_names(release) | {"loaded": True} for release in heads]}


@router.get("/scenarios/{scenario:path}/releases")
@router.get("/scenarios/{scenario:path}/versions")
def list_releases(request: Request) -> Json:
    scenario = _scenario(request)
    return {"scenario": scenario.name, _last_word(request): _rows(scenario)[::-1]}


@router.post("/scenarios/{scenario:path}/rollback")
def roll_back(request: Request, body: JsonBody) -> Json:
    return _restore(request, body, "rollback")


@router.post("/scenarios/{scenario:path}/promote")
def promote(request: Request, body: JsonBody) -> Json:
    return _restore(request, body, "promote")


def _restore(request: Request, body: Json, operation: Literal["rollback", "promote"]) -> Json:
    target = checked(Target, {"release_id": body.get("artifact_version")} | body).release_id
    return _names(service_of(request).scenarios.restore(_scenario(request).name, target, operation))


@router.get("/harness")
def harness(request: Request) -> Response:
    scenario, query = _scenario(request), request.query_params
    asked = query.get("release_id") or query.get("version")
    release = scenario.history.find(asked) if asked else scenario.head.release
    if not release.files:
        raise NotFoundError(f"The scenario {scenario.name!r} has no files. Set harness.folder.")
    manifest = _manifest(release) | {
        "files": open_tree(service_of(request).run.files, release.files),
        "gate": release.evidence if release.operation == "training" else None,
    }
    return JSONResponse(manifest, headers=dict.fromkeys(RELEASE_HEADERS, release.id))


@router.get("/harness/releases")
@router.get("/harness/versions")
def harness_releases(request: Request) -> Json:
    scenario = _scenario(request)
    return {"scenario": scenario.name, _last_word(request): _rows(scenario)}


def _last_word(request: Request) -> str:
    return request.scope["path"].rpartition("/")[2]
