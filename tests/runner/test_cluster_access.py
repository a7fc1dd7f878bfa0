"""Who may join the coordinator."""

import shutil
import socket
import ssl
import subprocess

import jax
import pytest

import llmdeploy
from llmdeploy.runner.cluster_access import check_cluster_access
from tests.kit.processes import COMMAND, environment, raw, run, server, settings, until

FILES = 'mtls_cert_file = "host.pem"\nmtls_key_file = "host.key"\nmtls_ca_file = "ca.pem"\n'


def profile(folder, coordinator, more=""):
    (path := folder / "two.toml").write_text(
        'extends = "emulated"\n[gpus.0]\ncount = 1\n'
        f'[cluster]\nhosts = 2\nbandwidth = "10 GB/s"\ncoordinator = "{coordinator}"\n{more}'
    )
    return f"profile={path}"


@pytest.fixture
def certificates(tmp_path):
    openssl = shutil.which("openssl") or pytest.skip("no openssl")
    new = f"{openssl} req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=host -keyout host.key -out host.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


def test_beyond_loopback_it_takes_mtls_or_the_recipes_word(tiny_recipe, tmp_path):
    def check(coordinator, *more):
        check_cluster_access(llmdeploy.plan(tiny_recipe, [profile(tmp_path, coordinator), *more]))

    for coordinator in ("127.0.0.1:1", "[::1]:1", "localhost:1"):
        check(coordinator)
    check("10.0.0.1:1", "serving.allow_unauthenticated=true")
    for coordinator in ("10.0.0.1:1", "0.0.0.0:1", "[::]:1", "first:1"):
        with pytest.raises(llmdeploy.InputError, match="mtls_cert_file.*allow_unauthenticated"):
            check(coordinator)
    with pytest.raises(llmdeploy.InputError, match="needs all of"):
        check("10.0.0.1:1", "profile.cluster.mtls_ca_file=ca.pem")


def test_unusable_files_are_named_before_anything_starts(tiny_recipe, certificates):
    chosen = profile(certificates, "127.0.0.1:1", FILES.replace("host.key", "ca.key"))
    for detach in ([], ["--detach"]):
        done = run("apply", tiny_recipe, "--set", chosen, "--rank", 0, *detach)
        assert done.returncode == 2 and f"mtls_key_file {certificates}/ca.key" in done.stderr
    (certificates / "ca.pem").unlink()
    with pytest.raises(llmdeploy.InputError, match="ca.pem.*No such file"):
        llmdeploy.load(tiny_recipe, [chosen])


def test_hosts_join_with_certificates_and_nobody_without(tiny_recipe, certificates):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    chosen = profile(certificates, f"127.0.0.1:{port}", FILES)
    arguments = tiny_recipe, *settings(chosen, "serving.parallel=1", "serving.context=64")
    if jax.__version_info__ < (0, 11, 2):
        done = run("apply", *arguments, "--rank", 0)
        assert done.returncode == 3 and "needs JAX 0.11.2" in done.stderr
        return

    def greeted(with_certificate):
        context = ssl.create_default_context(cafile=certificates / "ca.pem")
        context.set_alpn_protocols(["h2"])
        if with_certificate:
            context.load_cert_chain(certificates / "host.pem", certificates / "host.key")
        plain = socket.create_connection(("127.0.0.1", port), 30)
        try:
            with context.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
                return bool(connection.recv(1))
        except (ssl.SSLError, ConnectionError):
            return False

    command = [*COMMAND, "apply", *arguments, "--rank", "1", *settings("serving.port=0")]
    with subprocess.Popen(command, env=environment()) as second:
        try:
            with server(*arguments, "--rank", 0) as first:
                assert raw(first, "POST", "/completion", {"prompt": "a", "n_predict": 2})[0] == 200
                assert greeted(True) and not greeted(False)
            until(lambda: second.poll() == 0)
        finally:
            second.kill()
