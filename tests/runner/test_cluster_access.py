"""Who may join the coordinator."""

import shutil
import socket
import ssl
import subprocess

import pytest

import llmdeploy
from llmdeploy.runner.cluster_access import check_cluster_access
from tests.kit.processes import COMMAND, environment, raw, run, server, settings, until

MTLS_FILES = 'mtls_cert_file = "host.pem"\nmtls_key_file = "host.key"\nmtls_ca_file = "ca.pem"\n'


def profile_setting(folder, coordinator, more=""):
    """Writes a profile of two hosts, and returns the setting that selects it."""
    path = folder / "two.toml"
    path.write_text(
        'extends = "emulated"\n[gpus.0]\ncount = 1\n'
        f'[cluster]\nhosts = 2\nbandwidth = "10 GB/s"\ncoordinator = "{coordinator}"\n{more}'
    )
    return f"profile={path}"


@pytest.fixture
def certificates(tmp_path):
    openssl = shutil.which("openssl") or pytest.skip("no openssl")
    create = f"{openssl} req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=host -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(
            f"{create} {arguments}".split(), cwd=tmp_path, check=True, capture_output=True
        )
    return tmp_path


@pytest.mark.quick
def test_a_coordinator_beyond_loopback_needs_mtls_or_a_waiver(tiny_recipe, tmp_path):
    def check(coordinator, *more):
        check_cluster_access(
            llmdeploy.plan(tiny_recipe, [profile_setting(tmp_path, coordinator), *more])
        )

    for coordinator in ("127.0.0.1:1", "[::1]:1", "localhost:1"):
        check(coordinator)
    check("10.0.0.1:1", "serving.allow_unauthenticated=true")
    for coordinator in ("10.0.0.1:1", "0.0.0.0:1", "[::]:1", "first:1"):
        with pytest.raises(llmdeploy.InputError, match="mtls_cert_file.*allow_unauthenticated"):
            check(coordinator)
    with pytest.raises(llmdeploy.InputError, match="needs all of"):
        check("10.0.0.1:1", "profile.cluster.mtls_ca_file=ca.pem")


def test_unusable_files_are_named_before_anything_starts(tiny_recipe, certificates):
    setting = profile_setting(certificates, "127.0.0.1:1", MTLS_FILES.replace("host.key", "ca.key"))
    for detach in ([], ["--detach"]):
        done = run("apply", tiny_recipe, "--set", setting, "--rank", 0, *detach)
        assert done.returncode == 2 and f"mtls_key_file {certificates}/ca.key" in done.stderr
    (certificates / "ca.pem").unlink()
    with pytest.raises(llmdeploy.InputError, match="ca.pem.*No such file"):
        llmdeploy.load(tiny_recipe, [setting])


def test_hosts_join_with_certificates_and_nobody_without(tiny_recipe, certificates):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    setting = profile_setting(certificates, f"127.0.0.1:{port}", MTLS_FILES)
    arguments = tiny_recipe, *settings(setting, "serving.parallel=1", "serving.context=64")

    def is_admitted(with_certificate):
        context = ssl.create_default_context(cafile=certificates / "ca.pem")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it is the server that is under test
        context.set_alpn_protocols(["h2"])
        if with_certificate:
            context.load_cert_chain(certificates / "host.pem", certificates / "host.key")
        plain = socket.create_connection(("127.0.0.1", port), 30)
        try:
            with context.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
                return bool(connection.recv(1))
        except ssl.SSLError, ConnectionError:
            return False

    command = [*COMMAND, "apply", *arguments, "--rank", "1", *settings("serving.port=0")]
    with subprocess.Popen(command, env=environment()) as follower:
        try:
            with server(*arguments, "--rank", 0) as leader:
                assert raw(leader, "POST", "/completion", {"prompt": "a", "n_predict": 2})[0] == 200
                assert is_admitted(True) and not is_admitted(False)
            until(lambda: follower.poll() == 0)
        finally:
            follower.kill()
