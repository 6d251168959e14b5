"""Remembers what this process has loaded, so that its saves can say where they started from."""

# By server and then by run, the last checkpoint loaded. The run that was loaded last comes last.
_loaded: dict[str, dict[str, str]] = {}


def note_load(server: str, name: str) -> None:
    by_run = _loaded.setdefault(server, {})
    by_run.pop(_run_of(name), None)
    by_run[_run_of(name)] = name


def parent_for(server: str, name: str) -> str:
    """A run's own checkpoint comes first: a job may load a teacher after it has resumed."""
    by_run = _loaded.get(server, {}).copy()
    return by_run.get(_run_of(name)) or next(reversed(by_run.values()), "")


def _run_of(name: str) -> str:
    return name.rpartition("/")[0]
