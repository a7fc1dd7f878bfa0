"""The stored state of deployments, without any server."""

import json
import os
import re
from pathlib import Path

import pytest

from llmdeploy import InputError
from llmdeploy.deploy import foreground, lifecycle, records
from llmdeploy.deploy.labels import dns_label

pytestmark = pytest.mark.quick
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMDEPLOY_STATE", str(tmp_path))


def contains(data, subset):
    if isinstance(subset, dict):
        return all(contains(data[key], value) for key, value in subset.items())
    return data == subset


def test_a_record_of_format_1_still_opens_whole():
    stored = json.loads((STORED / "record-1.json").read_text())
    assert contains(records.DeploymentRecord.model_validate(stored).model_dump(), stored)


def test_different_names_get_different_labels():
    names = ["a" * 36, "a" * 36 + "1", "a" * 200, "模型", "модель", "model", "7b", "model-7b"]
    names += ["q3.5", "q3-5", "Q3-5", "chat", "chat-peers"]
    labels = [dns_label(name) for name in names]
    service_names = labels + [f"{label}-peers" for label in labels]
    assert len(set(service_names)) == 2 * len(names) and dns_label("chat") == "chat"
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{,50}[a-z0-9]", label) for label in labels)
    # The records of earlier releases are in folders with such names.
    assert records.deployment_folder("my/model 1").name == "my-model-1-b1ef2349"


def test_a_stopped_deployment_is_destroyed_only_by_its_exact_name():
    record = records.DeploymentRecord(
        name="chat", run="0", pid=os.getpid(), rank=0, identity="", memory={}
    )
    records.deployment_folder("chat").mkdir(parents=True)
    record.save()
    assert records.find_record("chat").status()["state"] == "stopped"
    with pytest.raises(InputError, match="no deployment 'chta'; did you mean 'chat'"):
        lifecycle.destroy("chta")
    lifecycle.destroy("chat")
    assert not records.all_records()


def test_a_memory_claim_ends_with_its_block():
    with foreground.claim_memory("chat", {"host": 5}):
        (claim,) = foreground.live_claims()
        assert (claim.pid, claim.memory) == (os.getpid(), {"host": 5})
    assert not foreground.live_claims()
