"""An OAuth login, stored and refreshed as the huggingface_hub library does."""

import configparser
import json
import subprocess
import sys
import time

import pytest
from fake_hub import Reply

CLIENT = {"HF_DEVICE_CODE_OAUTH_CLIENT_ID": "the fake hub's"}
DAY = 24 * 3600
GRANT = {"access_token": "secret_new", "refresh_token": "secret_next", "expires_in": 30 * DAY, "token_type": "Bearer"}


class Home:
    def __init__(self, folder):
        self.token, self.stored = folder / "token", folder / "stored_tokens"
        folder.mkdir(parents=True)

    def log_in(self, seconds_left):
        logins = configparser.ConfigParser(interpolation=None)
        logins["a [token]"] = {"hf_token": "secret_plain"}
        logins["oauth-me"] = {"hf_token": "secret_old", "refresh_token": "secret+%=:"}
        logins["oauth-me"]["expires_at"] = str(int(time.time()) + seconds_left)
        with self.stored.open("w") as file:
            logins.write(file)
        self.token.write_text("secret_old")

    def logins(self):
        logins = configparser.ConfigParser(interpolation=None)
        logins.read(self.stored)
        return {name: dict(logins[name]) for name in logins.sections()}


@pytest.fixture
def home(hub, fetch, model):
    hub.tokens["org/model"] = "secret_new"
    hub.grants["secret+%=:"] = GRANT
    return Home(fetch.cache.parent)


def test_a_login_is_refreshed_as_the_library_does_it(hub, fetch, model, home):
    home.log_in(3600)
    code = "import huggingface_hub; assert huggingface_hub.get_token() == 'secret_new'"
    subprocess.run([sys.executable, "-c", code], env=fetch.environment | CLIENT, check=True)
    theirs = home.logins()

    hub.grants["secret+%=:"] = GRANT
    home.log_in(3600)
    for file in (home.token, home.stored):
        file.chmod(0o644)
    assert fetch.files("model", "org/model", **CLIENT) == model and "secret" not in fetch.log
    ours = home.logins()
    assert 0 <= int(ours["oauth-me"].pop("expires_at")) - int(theirs["oauth-me"].pop("expires_at")) < 3600
    assert ours == theirs and home.token.read_text() == "secret_new"
    assert [file.stat().st_mode & 0o777 for file in (home.token, home.stored)] == [0o600] * 2
    first, second = hub.seen("POST", "")
    assert (first.path, first.query, first.headers["Content-Type"]) == (
        second.path,
        second.query,
        second.headers["Content-Type"],
    )


def test_ranks_that_start_together_refresh_once(hub, fetch, home):
    home.log_in(-DAY)
    hub.fault("POST", "", lambda _: time.sleep(0.3))
    for process in [fetch.start("model", "org/model", **CLIENT) for _ in range(4)]:
        fetch.finish(process)
    assert len(hub.seen("POST", "")) == 1


@pytest.mark.parametrize(
    ("seconds_left", "variables"),
    [
        (2 * DAY, {}),
        (-DAY, {"HF_TOKEN": "other"}),
        (-DAY, {"HF_HUB_OFFLINE": 1}),
        (-DAY, {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}),
    ],
)
def test_a_login_that_is_fresh_or_not_in_use_is_left_alone(hub, fetch, home, seconds_left, variables):
    home.log_in(seconds_left)
    assert "expire" not in fetch.error(3, "model", "org/model", **CLIENT | variables)
    assert not hub.seen("POST", "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("mirror", "mirror in HF_ENDPOINT"),
        ("unlockable", "lock"),
        ("revoked", "HTTP 400"),
        ("redirect", "HTTP 307"),
        ("odd token", "gave no token"),
    ],
)
def test_a_login_that_cannot_be_refreshed_is_kept_and_named_as_the_cause(hub, fetch, home, fault, cause):
    home.log_in(-DAY)
    before = home.logins()
    hub.fault("HEAD", "", Reply(401))
    if fault == "unlockable":
        home.stored.with_suffix(".lock").mkdir()
    elif fault == "revoked":
        hub.grants.clear()
    elif fault == "redirect":
        hub.fault("POST", "", Reply(307, {"Location": f"{hub.files_url}/oauth/token"}))
    elif fault == "odd token":
        hub.fault("POST", "", Reply(200, body=json.dumps({"access_token": "secret\nX-Other: 1"}).encode()))
    warning, error = fetch.error(3, "model", "org/model", **{} if fault == "mirror" else CLIENT).splitlines()
    assert cause in warning and "has expired. Run `hf auth login --force`" in error and "secret" not in fetch.log
    assert [request.host for request in hub.seen("POST", "")] == ([] if fault in ("mirror", "unlockable") else ["hub"])
    assert (home.logins(), home.token.read_text()) == (before, "secret_old")
    assert not list(home.token.parent.glob("*.partial"))


def test_a_token_file_that_is_something_else_is_not_read_whole(fetch, home):
    with home.token.open("w") as file:
        file.truncate(1 << 30)
    assert f"{home.token}: larger than 1 MiB" in fetch.error(3, "model", "org/model")
