"""The lab's database, and the tools that the agents get."""

import asyncio
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from agent import ToolContext, tool

SECONDS = float(os.environ.get("LAB_SECONDS", "3"))  # that an instrument or a supplier takes


class Report(BaseModel):
    sample: str
    purity: float | None  # None if it could not be measured


@dataclass(frozen=True)
class Lab:
    path: Path

    async def query(self, statement: str, *values: str) -> list[tuple[str, ...]]:
        def run() -> list[tuple[str, ...]]:
            with closing(sqlite3.connect(self.path, timeout=60)) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS actions(user, action, item)")
                return db.execute(statement, values).fetchall()

        return await asyncio.to_thread(run)

    async def act(self, user: str, action: str, item: str) -> None:
        await self.query("INSERT INTO actions VALUES (?, ?, ?)", user, action, item)
        await asyncio.sleep(SECONDS)


@tool(repeatable=True)
async def history(context: ToolContext[Lab]) -> list[tuple[str, ...]]:
    """List what has been ordered and measured for this user."""
    return await context.deps.query("SELECT action, item FROM actions WHERE user = ?", context.user)


@tool(approval=True)
async def order(reagent: str, context: ToolContext[Lab]) -> str:
    """Order a reagent from the supplier."""
    await context.deps.act(context.user, "order", reagent)
    return f"Ordered {reagent}."


@tool
async def measure(sample: str, context: ToolContext[Lab]) -> float:
    """Measure a sample's purity, which uses the sample up."""
    await context.deps.act(context.user, "measure", sample)
    return 1 - len(sample) / 1000  # in place of an instrument
