"""The files in docker/ are valid, and agree with each other and with the sidecar."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path, PurePosixPath
from unittest import mock
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest
import yaml

from adktrace.core.tokens import TokenScope
from adktrace.sidecar.config import ServerSettings, SidecarSettings
from adktrace.sidecar.config.options import format_variable
from adktrace.sidecar.config.quantities import parse_disk_size
from adktrace.sidecar.config.settings import validate_settings
from adktrace.sidecar.errors import StartupError
from tests.dashboards.grafana import ALERTS, BOARDS, get_panel
from tests.dashboards.promtool import run_promtool
from tests.support.programs import require_program, require_python, run_process, wait_until
from tests.support.sidecar import COMMAND, SidecarProcess, build_environment

DOCKER = Path(__file__).parents[2] / "docker"
IMAGE = dict(re.findall(r"^([A-Z]+) (.*)$", (DOCKER / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE))
"""The last instruction of each kind."""
IMAGE_VARIABLES = dict(pair.split("=") for pair in IMAGE["ENV"].split())
SERVER_OPTIONS = ("-f", DOCKER / "compose.server.yaml", "--profile", "server")
SECRET_KEYS = {scope.name.lower(): scope for scope in TokenScope}


def run_and_capture(*command):
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def load_services(*options):
    arguments = ("-f", DOCKER / "compose.yaml", *options, "config", "--format", "json")
    return json.loads(run_and_capture(require_program("docker-compose"), *arguments))["services"]


@pytest.fixture(scope="module")
def services():
    return load_services("--profile", "demo")


def load_image_settings(variables, settings_type=SidecarSettings):
    """Load the settings as the image would. Raise StartupError if they are invalid."""
    assert set(variables) <= set(map(format_variable, settings_type.model_fields))
    with mock.patch.dict(os.environ, IMAGE_VARIABLES | variables, clear=True):
        settings = settings_type.load()
    validate_settings(settings)
    return settings


def get_bind_mounts(service):
    """Map each container path to its path in the repository."""
    return {item["target"]: Path(item["source"]) for item in service.get("volumes", ()) if item["type"] == "bind"}


def load_provisioning(services, kind):
    (file,) = [
        source for target, source in get_bind_mounts(services["grafana"]).items() if f"/provisioning/{kind}/" in target
    ]
    return yaml.safe_load(file.read_text())


def load_manifests(file_name):
    return list(yaml.safe_load_all((DOCKER / "kubernetes" / file_name).read_text()))


def load_container_settings(container, secret_directory, settings_type):
    """Load the settings of a Kubernetes container, with each key of a secret as its own value."""
    for key in SECRET_KEYS:
        (secret_directory / key).write_text(key)
    variables, mount_path = {}, container["volumeMounts"][-1]["mountPath"]
    for item in container["env"]:
        value = item.get("value") or item["valueFrom"]["secretKeyRef"]["key"]
        value = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], value)
        variables[item["name"]] = value.replace(mount_path, str(secret_directory))
    variables.pop("SERVER_TOKEN", None)
    return load_image_settings(variables, settings_type)


def get_last_port(services, name):
    return services[name]["ports"][-1]


def test_image_is_unprivileged_and_requires_a_token():
    assert int(IMAGE["USER"].partition(":")[0]) > 0
    with pytest.raises(StartupError, match="ADKTRACE_TOKEN"):
        load_image_settings({})
    settings = load_image_settings({"ADKTRACE_TOKEN": "secret"})
    assert IMAGE["EXPOSE"] == f"{settings.grpc.port} {settings.http.port}"
    assert settings.data.parent == Path(IMAGE["VOLUME"])


def test_the_health_check_and_the_demo_work_against_a_sidecar(services, tmp_path):
    port = str(load_image_settings(services["sidecar"]["environment"]).http.port)
    _, *probe = json.loads(IMAGE["HEALTHCHECK"].partition("CMD")[2])
    with SidecarProcess(tmp_path) as sidecar:
        probe = [COMMAND[0], *(word.replace(port, str(sidecar.http_port)) for word in probe)]
        assert str(sidecar.http_port) in probe[-1]
        run_and_capture(*probe)
        arguments = [word.replace(f"http://sidecar:{port}", sidecar.url) for word in services["demo"]["command"]]
        assert sidecar.url in arguments
        with run_process([*COMMAND, *arguments, "--turns", "0"], tmp_path / "demo.log", env=build_environment()):
            wait_until(lambda: sidecar.read_metric("adktrace_invocations_total", origin="turn"))
    assert subprocess.run(probe, capture_output=True).returncode == 1


def test_the_stack_is_pinned_and_on_loopback(services):
    assert [name for name, service in services.items() if "demo" in service.get("profiles", ())] == ["demo"]
    for service in load_services(*SERVER_OPTIONS, "--profile", "demo").values():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$|clickhouse-server:\d+\.\d+$", service["image"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(source.exists() for source in get_bind_mounts(service).values())
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"


def test_compose_services_use_the_sidecar_addresses(services):
    sidecar = services["sidecar"]
    settings = load_image_settings(sidecar["environment"])
    job, _ = yaml.safe_load((DOCKER / "prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"sidecar:{settings.http.port}"]}]
    assert "sidecar" in settings.allow_host
    assert [port["target"] for port in sidecar["ports"]] == [settings.grpc.port, settings.http.port]
    assert [volume["target"] for volume in sidecar["volumes"]] == [IMAGE["VOLUME"]]
    assert [destination.address.host in services for destination in settings.forward] == [True]
    assert settings.jaeger_url == f"http://localhost:{get_last_port(services, 'jaeger')['published']}"
    (debugger,) = [item for item in BOARDS["invocation"]["templating"]["list"] if item["name"] == "debugger"]
    assert debugger["query"] == f"http://localhost:{get_last_port(services, 'sidecar')['published']}"


def test_prometheus_finds_its_settings_and_the_alerts(services, tmp_path):
    for target, source in get_bind_mounts(services["prometheus"]).items():
        copy = tmp_path / target.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    flags = dict(flag.split("=") for flag in services["prometheus"]["command"])
    config = tmp_path / flags["--config.file"].lstrip("/")
    run_promtool("check", "config", config)
    assert [(config.parent / name).read_text() for name in yaml.safe_load(config.read_text())["rule_files"]] == [
        ALERTS.read_text()
    ]
    assert flags["--enable-feature"] == "exemplar-storage"


def test_grafana_finds_its_data_sources_and_dashboards(services):
    sources = {source["uid"]: source for source in load_provisioning(services, "datasources")["datasources"]}
    assert {source["type"]: source["url"] for source in sources.values()} == {
        name: f"http://{name}:{get_last_port(services, name)['target']}" for name in ("prometheus", "jaeger")
    }
    interval = yaml.safe_load((DOCKER / "prometheus.yml").read_text())["global"]["scrape_interval"]
    assert sources["prometheus"]["jsonData"]["timeInterval"] == interval

    board, debugger, explore = links = sources["prometheus"]["jsonData"]["exemplarTraceIdDestinations"]
    assert {link["name"] for link in links} == {"trace_id"}
    assert sources[explore["datasourceUid"]]["type"] == "jaeger"
    assert debugger["url"].startswith("${DEBUGGER_URL}/turns/")
    debugger_url = services["grafana"]["environment"]["DEBUGGER_URL"]
    assert debugger_url == f"http://localhost:{get_last_port(services, 'sidecar')['published']}"
    assert urlsplit(board["url"]).path == f"/d/{BOARDS['invocation']['uid']}"
    (variable,) = parse_qs(urlsplit(board["url"]).query)
    assert get_panel("invocation", "Trace")["targets"][0]["query"] == "${" + variable.removeprefix("var-") + "}"

    (provider,) = load_provisioning(services, "dashboards")["providers"]
    home = PurePosixPath(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"]
    assert (
        json.loads((get_bind_mounts(services["grafana"])[str(home.parent)] / home.name).read_text())
        == BOARDS["overview"]
    )


def test_kubernetes_example_matches_schemas():
    validate = (require_python("kubernetes-validate"), "-m", "kubernetes_validate", "--strict")
    assert run_and_capture(*validate, DOCKER / "kubernetes" / "agent.yaml").count("passed") == 2
    assert run_and_capture(*validate, DOCKER / "kubernetes" / "server.yaml").count("passed") == 2


def test_kubernetes_example_is_consistent_with_the_image(tmp_path):
    _, workload = load_manifests("agent.yaml")
    monitor = load_manifests("scraping.yaml")[0]["spec"]
    pod, (claim,) = workload["spec"]["template"], workload["spec"]["volumeClaimTemplates"]
    (sidecar,), (application,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    volumes = {volume["name"]: volume["secret"] for volume in pod["spec"]["volumes"]}
    data_mount, token_mount = sidecar["volumeMounts"]
    settings = load_container_settings(sidecar, tmp_path, SidecarSettings)

    assert settings.grpc.is_loopback
    assert settings.max_disk < parse_disk_size(claim["spec"]["resources"]["requests"]["storage"])
    assert data_mount == {"name": claim["metadata"]["name"], "mountPath": IMAGE["VOLUME"]}
    assert IMAGE["USER"].endswith(f":{pod['spec']['securityContext']['fsGroup']}")
    (scraped,) = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert sidecar["ports"] == [{"name": scraped["port"], "containerPort": settings.http.port}]
    assert (
        sidecar["startupProbe"]["httpGet"]["port"]
        == sidecar["livenessProbe"]["tcpSocket"]["port"]
        == settings.http.port
    )
    assert {token.read_value(): scope for scope, token in settings.tokens.items()} == SECRET_KEYS
    secret_name = volumes[token_mount["name"]]["secretName"]
    assert scraped["authorization"]["credentials"] == {"name": secret_name, "key": "metrics"}
    (mount,) = application["volumeMounts"]
    assert volumes[mount["name"]] == {"secretName": secret_name, "items": [{"key": "ingest", "path": "ingest"}]}
    assert {"name": "ADKTRACE_INGEST_TOKEN_FILE", "value": f"{mount['mountPath']}/ingest"} in application["env"]


def test_compose_prometheus_allows_only_its_own_origin_and_grafana_downloads_nothing(services):
    origin = f"http://localhost:{get_last_port(services, 'prometheus')['published']}"
    assert f"--web.cors.origin={origin}" in services["prometheus"]["command"]
    assert services["grafana"]["environment"]["GF_PLUGINS_PREINSTALL_DISABLED"] == "true"


def test_server_profile_connects_the_sidecar_prometheus_and_grafana():
    services = load_services(*SERVER_OPTIONS)
    settings = load_image_settings(services["server"]["environment"], ServerSettings)
    forward = load_image_settings(services["sidecar"]["environment"]).forward
    assert [item.name for item in forward] == ["grpc://jaeger:4317", f"grpc://server:{settings.grpc.port}"]
    _, job = yaml.safe_load((DOCKER / "prometheus.yml").read_text())["scrape_configs"]
    assert job["dns_sd_configs"] == [{"names": ["server"], "type": "A", "port": settings.http.port}]

    mounts = {PurePosixPath(target).name: source for target, source in get_bind_mounts(services["grafana"]).items()}
    board = json.loads(mounts["adktrace-invocation.json"].read_text())
    (debugger,) = [item["query"] for item in board["templating"]["list"] if item["name"] == "debugger"]
    server_url = f"http://localhost:{get_last_port(services, 'server')['published']}"
    assert debugger == services["grafana"]["environment"]["DEBUGGER_URL"] == server_url
    (source,) = yaml.safe_load(mounts["clickhouse.yaml"].read_text())["datasources"]
    assert source["type"] == services["grafana"]["environment"]["GF_PLUGINS_PREINSTALL_SYNC"]
    assert settings.clickhouse == "http://{host}:8123/{defaultDatabase}".format_map(source["jsonData"])
    (users,) = get_bind_mounts(services[source["jsonData"]["host"]]).values()
    assert ElementTree.parse(users).findtext("users/grafana/grants/query") == "GRANT SELECT ON adktrace.*"


def test_kubernetes_sidecars_reach_the_server_with_its_ingest_token(tmp_path):
    service, workload = load_manifests("server.yaml")
    pod, monitor = workload["spec"]["template"], load_manifests("scraping.yaml")[1]["spec"]
    (container,) = pod["spec"]["containers"]
    settings = load_container_settings(container, tmp_path, ServerSettings)
    assert {token.read_value(): scope for scope, token in settings.tokens.items()} == SECRET_KEYS
    assert service["spec"]["selector"] == monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    ports = {"grpc": settings.grpc.port, "http": settings.http.port}
    assert {port["name"]: port["containerPort"] for port in container["ports"]} == ports
    assert {port["targetPort"]: port["port"] for port in service["spec"]["ports"]} == ports

    (sidecar,) = load_manifests("agent.yaml")[1]["spec"]["template"]["spec"]["initContainers"]
    sidecar_settings = load_container_settings(sidecar, tmp_path, SidecarSettings)
    headers = {item.name: item.build_headers(sidecar_settings.forward_header) for item in sidecar_settings.forward}
    assert headers == {
        "grpc://jaeger-collector:4317": {},
        f"http://{service['metadata']['name']}:{ports['http']}": {"authorization": "Bearer ingest"},
    }
