"""The commands `profile list`, `profile show` and `profile probe`."""

from typing import Annotated

import tomli_w
import typer

from llmdeploy.cli import render
from llmdeploy.progress import log
from llmdeploy.spec.loading import builtin_names, load_profile
from llmdeploy.spec.profile import Profile
lazy from llmdeploy.tune.probe import probe

commands = typer.Typer(help="Hardware profiles.", no_args_is_help=True)


@commands.command("list")
def list_profiles() -> None:
    """List the built-in profiles."""
    render.show_profiles([load_profile(name).profile for name in builtin_names("profiles")])


@commands.command("show")
def show_profile(
    name: Annotated[str, typer.Argument(help="A name, or a .toml path.")] = "auto",
) -> None:
    """Print a profile as TOML, with everything that it extends filled in."""
    _print_profile(load_profile(name).profile, with_name=True)


@commands.command("probe")
def probe_profile() -> None:
    """Measure this machine, and print a profile that is fit to commit."""
    detected = load_profile("auto")
    for notice in detected.notices:
        log.warning(notice)
    # Without a name, the profile takes that of the file in which the user saves it.
    _print_profile(probe(detected.profile), with_name=False)


def _print_profile(profile: Profile, *, with_name: bool) -> None:
    data = profile.as_data()
    if not with_name:
        data.pop("name", None)
    print(f"# Kernels: {profile.best_kernels}. Ever run on such hardware: {profile.ever_run}.")
    print(tomli_w.dumps(data), end="")
