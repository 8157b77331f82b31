import contextlib
import secrets
import shutil
import socket
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import tiny
import tomli_w
from cheating import Cheat

import fedloom
from fedloom.client.low_rank import LowRankClient
from fedloom.reporting.progress import Progress
from fedloom.sites.job import Job
from fedloom.sites.pki.kit import open_kit
from fedloom.sites.server import session
from fedloom.sites.site import worker
from fedloom.sites.site.enforcer import PolicyEnforcer
from fedloom.sites.site.join_settings import JoinSettings, site_options
from fedloom.sites.site.policy import Policy
from fedloom.sites.site.site import Site, SiteSeeds
from fedloom.sites.transport import client, grpc_link, watchdog
from fedloom.sites.transport.calls import Unreachable
from fedloom.sites.transport.probe import probe

TRUSTING = """\
version = 2
secure = false
min_sites = 1
own_scores = true
embedding_updates = "always"
duplicate_counts = true
small_sums = true
server_weights = ["any"]
"""


@pytest.fixture(scope="session")
def provisioned(tmp_path_factory):
    kits = tmp_path_factory.mktemp("provisioned") / "kits"
    fedloom.provision(kits, server="localhost", sites="a,b,c")
    return kits


@pytest.fixture
def kits(provisioned, tmp_path):
    """A copy of three sites' kits, for a port that is free."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    kits = shutil.copytree(provisioned, tmp_path / "kits")
    for info in kits.glob("*/kit.json"):
        info.write_text(info.read_text().replace('"port": 8002', f'"port": {port}'))
    return kits


@pytest.fixture
def files(tmp_path):
    rows = tiny.make_rows(180)
    rows[60:66] = rows[:6]
    return {
        name: tiny.write_csv(tmp_path / f"{name}.csv", rows[60 * at : 60 * at + 60]) for at, name in enumerate("abc")
    }


class Closed(BaseException):
    pass


class Link:
    """A site's connection, made of function calls. Its federation's `tamper` sees each call and each announcement."""

    def __init__(self, federation, kit):
        self.federation = federation
        self.name = kit.info.name
        self.identity = kit.info.sites[self.name].identity

    def announcements(self, header):
        service, header, _ = self._reach(header | {"call": "attend"}, b"")
        connection_id = secrets.token_hex(4)
        try:
            for frame in service.announcements(self.identity, connection_id, header):
                self._reach(header, b"", service)
                self.federation.received.append((self.name, *frame))
                yield frame
        finally:
            service.on_disconnect(connection_id)

    def call(self, header, data):
        service, header, data = self._reach(header, data)
        self.federation.calls.append((self.name, header["call"], data))
        answer, data = service.answer(self.identity, header, [data] if data else [])
        self.federation.received.append((self.name, header, data))
        return answer, iter([data])

    def _reach(self, header, data, service=None):
        if self.federation.is_closed:
            raise Closed
        service = service or self.federation.service
        if service is None:
            raise Unreachable
        return service, *self.federation.tamper(self.name, header, data)


class Threads:
    """A federation whose sites are threads, and whose link is a function call. All else is as on real sites."""

    def __init__(self, kits, files, out, quick):
        self.kits, self.files, self.out, self.quick = kits, files, out, quick
        self.service, self.is_closed, self.sites, self.pool = None, False, {}, ThreadPoolExecutor(8)
        self.tamper = lambda name, header, data: (header, data)
        self.calls = []  # what the sites have sent
        self.received = []  # and what they have got, with the announcement's or the call's header
        self.usual_policy = "version = 2"
        self.usual = {"rounds": 1, "lr": 1e-3, "dropout": 0}
        self.reporting = []  # the sites that got the last run's model, and end once their reports are written

    @contextlib.contextmanager
    def listening(self, kit, service):
        self.service = service
        try:
            yield
        finally:
            self.service = None

    def connect(self, kit, proxy):
        return contextlib.nullcontext(Link(self, kit))

    def policy(self, text, names=None):
        """Give the sites a policy that has these lines beyond the federation's usual ones."""
        settings = tomllib.loads(self.usual_policy) | tomllib.loads(text)
        for name in names or self.files:
            (self.kits / name / "policy.toml").write_text(tomli_w.dumps(settings))

    def settings(self, name, options, **flags):
        own = site_options(self.files[name], {"threads": 1, "kernel": "blas", "device": "cpu"} | options)
        return JoinSettings(str(self.kits / name), own, **flags)

    def join(self, name, alone=False, stay=False, proxy=None, **options):
        settings = self.settings(name, options, alone=alone, stay=stay, proxy=proxy)
        self.sites[name] = self.pool.submit(worker.run_site, settings)

    def join_all(self, names=None):
        wait(self.reporting)  # or one that is about to end would be taken for a site of the next run
        for name in names or self.files:
            if name not in self.sites or self.sites[name].done():
                self.join(name)

    def serve(self, joining=None, **options):
        self.join_all(joining)
        usual = self.quick | self.usual | {"out": self.out}
        run = fedloom.serve(self.kits / "server", **usual | options)
        delivered = [site["name"] for site in run.summary()["sites"] if site["has_model"]]
        self.reporting = [self.sites[name] for name in delivered]
        return run

    def restart(self):
        """Stop the sites, so that they join again."""
        self.is_closed = True
        for site in self.sites.values():
            site.exception(60)
        self.is_closed = False

    def report(self, name):
        return fedloom.Run(self.sites[name].result(60))


@pytest.fixture
def threads(hospitals, monkeypatch):
    """Sites that consent to everything and use the job's seed, so that they can be held to their simulation."""
    hospitals.usual_policy = TRUSTING
    hospitals.usual["secure"] = False
    hospitals.policy("")
    monkeypatch.setattr(Site, "_seeds", lambda self, exchange, keys: SiteSeeds(None, None))
    return hospitals


@pytest.fixture
def trusting(kits):
    """Give real sites the policy that consents to everything."""
    for name in "abc":
        (kits / name / "policy.toml").write_text(TRUSTING)


@pytest.fixture
def hospitals(kits, files, quick, tmp_path, monkeypatch):
    """Sites with the policies that their kits came with."""
    federation, lock = Threads(kits, files, tmp_path / "served", quick), threading.RLock()

    def in_turn(function):
        """torch's generator is one for all threads."""

        def call(*arguments, **options):
            with lock:
                return function(*arguments, **options)

        return call

    drawing = [
        (Site, "_open_session"),
        (PolicyEnforcer, "answer"),
        (PolicyEnforcer, "answer_once"),
        (LowRankClient, "apply"),
        (worker, "write_report"),
    ]
    for owner, name in drawing:
        monkeypatch.setattr(owner, name, in_turn(getattr(owner, name)))
    monkeypatch.setattr(session, "listening", federation.listening)
    monkeypatch.setattr(worker, "connect", federation.connect)
    monkeypatch.setattr(client, "probe", lambda kit, proxy: None)
    monkeypatch.setattr(grpc_link, "TICK_SECONDS", 0.1)
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.01)
    yield federation
    federation.is_closed = True
    federation.pool.shutdown()


@pytest.fixture
def over_grpc(hospitals, monkeypatch):
    """The same sites, on real connections over loopback, which count as silent after 3 s."""

    def pause(rpc):
        if hospitals.is_closed:
            raise Closed
        time.sleep(0.01)

    def on_unreachable(rpc):
        pause(rpc)
        usual_on_unreachable(rpc)

    usual_on_unreachable = client.RpcClient._on_unreachable
    monkeypatch.setattr(client.RpcClient, "_pause", pause)
    monkeypatch.setattr(client.RpcClient, "_on_unreachable", on_unreachable)
    monkeypatch.setattr(session, "listening", grpc_link.listening)
    monkeypatch.setattr(worker, "connect", grpc_link.connect)
    monkeypatch.setattr(client, "probe", probe)
    monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 3.0)
    yield hospitals
    hospitals.is_closed = True
    hospitals.pool.shutdown()  # while the patches hold


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in ("https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def same_split(monkeypatch):
    """Sites hold out the same rows in every run. By chance, a secret split can leave too few for a sum."""
    draw_seeds = Site._seeds

    def with_fixed_split(site, exchange, keys):
        seeds = draw_seeds(site, exchange, keys)
        return seeds if seeds.split is None else SiteSeeds(split=1, own=seeds.own)

    monkeypatch.setattr(Site, "_seeds", with_fixed_split)


@pytest.fixture
def cheat(hospitals, same_split, monkeypatch):
    return Cheat(hospitals, monkeypatch)


@pytest.fixture
def open_session(kits, files, tiny_model, monkeypatch):
    """Site a, under a policy that allows plain runs, as a server that asks anything finds it."""
    monkeypatch.setattr("fedloom.sites.site.site.digest_for_copies", lambda runner, config: "same")
    monkeypatch.setattr(Site, "_seeds", lambda self, exchange, keys: SiteSeeds(None, None))
    kit = open_kit(kits / "a", is_server=False)

    def open_session(policy, run="run", form="label", **options):
        usual = {"task": "classify", "model": str(tiny_model()), "labels": list(tiny.TOPICS), "head_init": "random"}
        options = usual | {"embeddings": "frozen"} | options
        job = Job(run=run, options=options, sites=list("abc"), form=form, fingerprint="same")
        own = site_options(files["a"], {"threads": 1, "precision": "fp32", "kernel": "blas"})
        return Site(kit, Policy(**{"secure": False} | policy), own, Progress(quiet=True)).session_for(job)

    return open_session
