"""What the sidecar runs, and within which bounds. Times are in seconds."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_YEAR_S = 366 * 86400


def _split(value: Any) -> Any:
    """A list may be written as one string with commas, as it must be in a variable."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    parts = [map(str.strip, it.split(",")) if isinstance(it, str) else [it] for it in items]
    return [it for part in parts for it in part if it != ""]


Listed = BeforeValidator(_split)
Role = Literal["consumer", "worker", "relay"]


class LimitSettings(BaseModel):
    """Fleet-wide limits on the sends to one provider. 0 switches a limit off."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    rate: float = Field(default=0, ge=0, le=1e6, description="Sends a second.")
    burst: int = Field(default=1, ge=1, le=10**6, description="Sends that may start at once.")
    concurrency: int = Field(default=0, ge=0, le=10**6, description="Sends in flight.")
    scope_rate: float = Field(default=0, ge=0, le=1e6, description="As rate, for each scope.")
    scope_burst: int = Field(default=1, ge=1, le=10**6, description="As burst, for each scope.")
    scope_concurrency: int = Field(
        default=0, ge=0, le=10**6, description="As concurrency, for each scope."
    )
    breaker_failures: int = Field(
        default=10,
        ge=0,
        description="Failed sends in a row on one pod that open a scope's or the provider's "
        "breaker.",
    )
    breaker_cooldown: float = Field(
        default=5,
        gt=0,
        le=86400,
        description="Seconds until one send may try the provider again. It doubles while such "
        "sends fail, up to max_backoff.",
    )
    ramp: int = Field(
        default=8,
        ge=0,
        le=10**6,
        description="Sends with which the fleet starts on a provider that may be cold. More "
        "follow with its answers.",
    )


class WorkSettings(BaseModel):
    handlers: Annotated[tuple[str, ...], Listed] = Field(
        default=(), description="Modules or Python files with handlers, beside the entry points."
    )
    entry_points: bool = Field(
        default=True, description="Load the plugins that installed packages register."
    )
    plugins: dict[str, Any] = Field(
        default={}, description="The configuration of plugins and resources, by name."
    )
    roles: Annotated[tuple[Role, ...], Listed] = Field(
        default=("consumer", "worker", "relay"),
        description="What this sidecar does, of consumer, worker and relay.",
    )
    lanes: Annotated[tuple[str, ...], Listed] = Field(
        default=(), description="The values of handlers' lane fields that this sidecar serves."
    )
    scoped: Annotated[tuple[str, ...], Listed] = Field(
        default=(), description="The types whose events must carry an actionscope from now on."
    )
    unscoped: Annotated[tuple[str, ...], Listed] = Field(
        default=(), description="The types that became scoped by mistake, and are to have no scope."
    )
    name: str | None = Field(
        default=None,
        min_length=1,
        max_length=100,
        description="This sidecar's name in histories. Default: the host's.",
    )
    concurrency: int = Field(
        default=100, ge=1, le=100_000, description="Actions that this sidecar runs at a time."
    )
    lease: float = Field(
        default=15, ge=0.2, le=3600, description="Seconds until a dead worker's actions move on."
    )
    handler_timeout: float = Field(
        default=300, gt=0, le=86400, description="Seconds that a handler may run between steps."
    )
    max_attempts: int = Field(
        default=10,
        ge=1,
        le=100,
        description="Failed attempts in a row that stall an action, or fail a low-consequence one.",
    )
    backoff: float = Field(
        default=1, ge=0.001, le=86400, description="Seconds before the first retry. It doubles."
    )
    max_backoff: float = Field(
        default=300, ge=0.001, le=86400, description="The most seconds between retries."
    )
    reconcile_budget: float = Field(
        default=3600,
        gt=0,
        le=_YEAR_S,
        description="Seconds of failing lookups after which an action is unknown.",
    )
    max_skew: float = Field(
        default=1,
        ge=0.05,
        le=60,
        description="Seconds by which this pod's clock and the store's may disagree.",
    )
    release_ttl: float = Field(
        default=60, gt=0, le=86400, description="Seconds for which a release allows its send."
    )
    retention: float = Field(
        default=7 * 86400,
        ge=1,
        le=100 * _YEAR_S,
        description="Seconds for which a finished action keeps its result and history. "
        "The default is for a new namespace; an existing one keeps its value unless this is set.",
    )
    limits: dict[str, LimitSettings] = Field(
        default={}, description="Limits by provider. '*' serves every provider that has none."
    )
    max_backlog: int = Field(
        default=100_000, ge=1, description="Due actions at which a type's intake pauses."
    )
    max_outbox: int = Field(
        default=100_000, ge=1, description="Unpublished events at which intake pauses."
    )
    start_timeout: float = Field(
        default=5,
        ge=0,
        description="Seconds for which start-up retries an unreachable server. 0 is without end.",
    )
    drain_delay: float = Field(
        default=0, ge=0, le=10**6, description="Seconds from SIGUSR1 to the drain that it asks for."
    )
    shutdown_timeout: float = Field(
        default=25, ge=1, le=86400, description="Seconds from SIGTERM to exit, at most."
    )

    @model_validator(mode="after")
    def _check_work_relations(self) -> Self:
        if self.backoff > self.max_backoff:
            raise ValueError("backoff is more than max_backoff; lower the one or raise the other")
        return self
