"""Finding this machine's cards."""

import pytest

from llmdeploy.spec import machine

pytestmark = pytest.mark.quick

MIB = 1 << 20


def test_an_amd_card_reports_its_free_memory(tmp_path, monkeypatch):
    sysfs_files = {
        "nodes/1/properties": "gfx_target_version 110000\ndrm_render_minor 128",
        "nodes/1/mem_banks/0/properties": f"size_in_bytes {24560 * MIB}",
        "drm/renderD128/device/mem_info_vram_used": f"{900 * MIB}\n",
    }
    for name, text in sysfs_files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(machine, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(machine, "_DRM", tmp_path / "drm")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [card.free for card in machine.cards()] == [23660 * MIB]
