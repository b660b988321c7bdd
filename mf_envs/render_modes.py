"""The render modes that every env offers."""

from typing import Any

from mf_envs import checks

METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 4}


def checked_mode(render_mode: str | None) -> str | None:
    return (
        None if render_mode is None else checks.one_of("render_mode", render_mode, METADATA["render_modes"])
    )
