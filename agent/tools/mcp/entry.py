"""One server of an `mcpServers` file."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

Text = Annotated[str, BeforeValidator(lambda v: str(v).lower() if isinstance(v, bool) else v)]
Which = bool | list[str]  # all of the server's tools, none, or those named


class ServerConfig(BaseModel):
    command: str | None = Field(None, min_length=1)
    args: list[Text] = []
    env: dict[str, Text] = {}
    cwd: str = "."
    url: str | None = Field(None, pattern=r"^https?://\S+$")
    headers: dict[str, Annotated[str, Field(pattern=r"^[ -~]*$")]] = {}
    type: Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp"] = "stdio"
    auto_approve: Which = Field(False, alias="autoApprove")
    repeatable: Which = False
    trust_hints: bool = Field(False, alias="trustHints")

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('it needs either a "command" or a "url"')
        return self


def covers(which: Which, tool: str) -> bool:
    return which if isinstance(which, bool) else tool in which
