"""What SIGHUP does: measure the server again, reopen the ledger, and read the settings again."""

import asyncio
from collections.abc import Callable, Iterable

from admission.backends.kinds import known_api
from admission.config.certificate import check_dates, load_certificate
from admission.config.settings import Settings, flag_of
from admission.core.errors import BadSetting
from admission.runtime.logs import log
from admission.server.app import App

# A tool that renews several files may send a signal for each.
_GATHERING_SECONDS = 0.1


class Reloads:
    """Makes one reload of the signals that arrive together."""

    def __init__(self, app: App, load: Callable[[], Settings]) -> None:
        self._app = app
        self._load = load
        self._is_due = False

    def ask(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_GATHERING_SECONDS, self._reload)

    def _reload(self) -> None:
        self._is_due = False
        reload(self._app, self._load)


def reload(app: App, load: Callable[[], Settings]) -> None:
    """Reload, while requests in progress go on. A bad file leaves the old settings in force."""
    old = app.settings
    app.gate.watch.forget()
    try:
        new, waiting = load().live_part_over(old)
        if old.has_file_keys and not new.has_file_keys:
            raise BadSetting("--config: the file sets nothing, as if it were caught half saved")
        if certificate := load_certificate(new):
            check_dates(new, certificate)
        app.configure(new)
    except BadSetting as error:
        app.reopen_ledger()
        log("error", "reload_failed", reason=str(error), note="the old settings stay in force")
        return
    if app.tls and certificate:
        app.tls.current = certificate
    if waiting:
        note = "these keep their old values until a restart"
        log("warning", "restart_needed", settings=_names(waiting), note=note)
    changed = [name for name, value in new if value != getattr(old, name)]
    log(
        "info",
        "reloaded",
        changed=_names(changed),
        overridden=_names(new.overridden) or None,
        certificate=str(new.ssl_certfile) if certificate else None,
    )
    warn_of_open_doors(new)


def warn_of_open_doors(settings: Settings) -> None:
    """Log each setting that lets input be cut."""
    if settings.shadow:
        log("warning", "shadow", note="the promises are off: what would be refused is forwarded")
    for path in filter(known_api, settings.pass_):
        note = "--pass opens a route that can be counted, so the server may cut its input unseen"
        log("warning", "counted_route_passed", path=path, note=note)


def _names(fields: Iterable[str]) -> list[str]:
    """Each one's flag. The named clients have none."""
    return [field if field == "clients" else flag_of(field) for field in fields]
