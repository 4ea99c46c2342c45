"""Reads the container files of examples/clusters, and stands in for an engine with bubblewrap.

The image holds what the Dockerfile copies. This interpreter's packages stand in for its
`pip install`.
"""

import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml
from docker.utils.build import exclude_paths
from support import ROOT

CLUSTERS = ROOT / "examples/clusters"
SHM_BYTES = 64 << 20


def build_context(root):
    """Return the files that Docker's client would send from `root`."""
    lines = (root / ".dockerignore").read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    sent = exclude_paths(str(root), patterns, "examples/clusters/Dockerfile")
    return {path for path in sent if (root / path).is_file()}


def instructions(name):
    """Return the arguments of each instruction of that name in the Dockerfile."""
    lines = (CLUSTERS / "Dockerfile").read_text().splitlines()
    return [line.split()[1:] for line in lines if line.startswith(f"{name} ")]


def copy_image(root, files, image):
    """Put into `image` what the Dockerfile copies, if its context is these files of `root`."""
    context = image.with_name("context")
    for name in files:
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, context / name)
    for *patterns, target in instructions("COPY"):
        (image / target).mkdir(parents=True, exist_ok=True)
        for pattern in patterns:
            sources = list(context.glob(pattern))
            assert sources, f"the context lacks {pattern}"
            for source in sources:
                if source.is_dir():
                    shutil.copytree(source, image / target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, image / target)


@dataclass
class Service:
    """What a file says about one kind of container."""

    command: list
    variables: dict
    mounts: dict  # by their place in the container: the folder or file, or None for an empty one
    is_read_only: bool
    replicas: int
    names: list  # the host names that lead to all its replicas
    ready_port: int = 0  # that a probe connects to
    cpus: int = 2

    def bubblewrap(self, host, image, etc):
        """Return the command that runs one container, with the service's command as process 1."""
        ((workdir,),) = instructions("WORKDIR")
        command = ["bwrap", "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts"]
        command += ["--hostname", host, "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
        command += ["--size", SHM_BYTES, "--tmpfs", "/dev/shm", "--dir", "/root"]
        for place, source in self.mounts.items():
            command += ["--ro-bind", source, place] if source else ["--tmpfs", place]
        system = "/usr", "/bin", "/lib", "/lib64", "/sys"
        for folder in *system, sys.base_prefix, sys.prefix, ROOT / "zmqloader":
            command += ["--ro-bind-try", folder, folder]
        command += ["--ro-bind", etc, "/etc", "--ro-bind", image, workdir, "--chdir", workdir]
        command += ["--remount-ro", "/"] * self.is_read_only + ["--clearenv"]
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        for item in {"PATH": path, "HOME": "/root", "HOSTNAME": host, **self.variables}.items():
            command += ["--setenv", *item]
        return list(map(str, [*command, "--", *self.command]))


def from_compose(folder):
    """Return the services by name. `folder` stands for the one that compose.yaml is in."""
    document, services = yaml.safe_load((CLUSTERS / "compose.yaml").read_text()), {}
    for name, service in document["services"].items():
        assert "shm_size" not in service
        mounts = dict.fromkeys(service.get("tmpfs", []))
        for secret in service["secrets"]:
            mounts[f"/run/secrets/{secret}"] = folder / document["secrets"][secret]["file"]
        for volume in service["volumes"]:
            source, place, mode = volume.split(":")
            assert mode == "ro"
            mounts[place] = folder / source
        services[name] = Service(
            shlex.split(service["command"]),
            service["environment"],
            mounts,
            service.get("read_only", False),
            service.get("deploy", {}).get("replicas", 1),
            names=[name],
        )
    return services


def from_kubernetes(secrets, claims):
    """Return the containers by name. The arguments give a folder for each secret and claim."""
    documents = list(yaml.safe_load_all((CLUSTERS / "kubernetes.yaml").read_text()))
    selectors = {
        document["metadata"]["name"]: document["spec"]["selector"].items()
        for document in documents
        if document["kind"] == "Service" and document["spec"]["clusterIP"] == "None"
    }

    def source_of(volume):
        if "secret" in volume:
            return secrets[volume["secret"]["secretName"]]
        if "emptyDir" not in volume:
            return claims[volume["persistentVolumeClaim"]["claimName"]]

    services = {}
    for workload in (each["spec"] for each in documents if "template" in each["spec"]):
        pod = workload["template"]["spec"]
        labels = workload["template"].get("metadata", {}).get("labels", {}).items()
        volumes = {volume["name"]: source_of(volume) for volume in pod["volumes"]}
        (container,) = pod["containers"]
        services[container["name"]] = Service(
            container["command"] + container.get("args", []),
            {variable["name"]: variable["value"] for variable in container["env"]},
            {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]},
            container.get("securityContext", {}).get("readOnlyRootFilesystem", False),
            workload.get("replicas", 1),
            names=[name for name, selector in selectors.items() if selector <= labels],
            ready_port=container.get("readinessProbe", {}).get("tcpSocket", {}).get("port", 0),
            # torchrun starts a rank for each CPU if it finds no GPU.
            cpus=container["resources"].get("limits", {}).get("nvidia.com/gpu", 2),
        )
    return services


def plan(services, image, folder):
    """Return what programs/run_containers.py needs, and write the containers' /etc."""
    etc, containers, hosts = folder / "etc", [], ["127.0.0.1 localhost"]
    for name, service in services.items():
        for replica in range(service.replicas):
            host, address = f"{name}-{replica}", f"10.0.0.{len(hosts)}"
            hosts.append(" ".join([address, host, *service.names]))
            containers.append(
                {
                    "host": host,
                    "address": address,
                    "command": service.bubblewrap(host, image, etc),
                    "ready_port": service.ready_port,
                    "cpus": service.cpus,
                }
            )
    etc.mkdir()
    (etc / "hosts").write_text("\n".join(hosts) + "\n")
    (etc / "host.conf").write_text("multi on\n")
    (etc / "nsswitch.conf").write_text("hosts: files\n")
    (etc / "passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    shutil.copy("/etc/ld.so.cache", etc)
    return containers
