"""Notes for the config keys that a user set, and that a plan could not act on."""

from kernels_ref._kernel import Config


def idle_keys(config: Config, **reasons: str | bool | None) -> list[str]:
    """A note for each key that was set and has a reason, which completes "... has no effect here, because"."""
    given = config.model_dump(exclude_unset=True, exclude_none=True)
    return [
        f"{key}={str(given[key]).lower()} has no effect here, because {why}."
        for key, why in reasons.items()
        if why and key in given
    ]


def fewer_parts(key: str, asked: int | None, made: int) -> list[str]:
    """A note if keys were cut into fewer parts than a config asked for."""
    if asked is None or made >= asked:
        return []
    return [f"{key}={asked} gives only {made} here, because the keys do not fill more parts."]
