"""A pretended machine with real cards' sizes, for tests of how a plan fills a card."""

from llmdeploy.spec import machine
from tests.kit import fake_cards
from tests.kit.fake_cards import FakeCard

MIB = 1 << 20
# The keys are built-in profiles. `reserved` is what CUDA's total lacks in public logs.
CARDS = {
    "h100": FakeCard("NVIDIA H100 80GB HBM3", "9.0", total=81559, reserved=469),
    "h200": FakeCard("NVIDIA H200", "9.0", total=143771, reserved=698),
    "gh200-96g": FakeCard("NVIDIA GH200 480GB", "9.0", total=97871, reserved=1103),
    "rtx-3070": FakeCard("NVIDIA GeForce RTX 3070", "8.6", total=8192, reserved=410),
    "rtx-4090": FakeCard("NVIDIA GeForce RTX 4090", "8.9", total=24564, reserved=490),
    "rtx-5090": FakeCard("NVIDIA GeForce RTX 5090", "12.0", total=32607, reserved=497),
}
H100 = CARDS["h100"]
RTX_4090 = CARDS["rtx-4090"]
# With a small KV cache and a large host, only the weights decide what goes on the card.
SETTINGS = ["serving.context=2k", "serving.parallel=1", "profile.host.memory=512 GiB"]


def card_installer(folder, monkeypatch):
    """Returns a function that sets this machine's cards. The machine starts with no deployments."""
    monkeypatch.setattr(machine, "has_plugin", lambda backend: True)
    monkeypatch.setenv("LLMDEPLOY_STATE", str(folder / "state"))
    return lambda *cards: fake_cards.install(folder, monkeypatch, *cards)


def write_big_recipe(folder, model_file):
    """Writes the recipe `big`, whose model is larger than an RTX card and so fills one."""
    path = folder / "big.yaml"
    path.write_text(f"name: big\nmodel: {{source: {model_file('gpt-oss-120b')}}}\n")
    return str(path)
