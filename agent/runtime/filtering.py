"""What a run does when the provider's content filter refuses a request."""

import shlex

from agent.errors import Pause
from agent.llm.interface import PromptFilteredError
from agent.runtime.background import drop_background
from agent.runtime.session import Session


def after_filtered_prompt(
    session: Session, task_id: str | None, error: PromptFilteredError
) -> None:
    """Returns if the request can be made again with less in it."""
    if drop_background(session, task_id):
        return
    name, what = session.state.identity.id, f"task {task_id}" if task_id else "the plan"
    redo = (
        f"--redo {shlex.join((name, task_id))} restarts the task without its steps. "
        if task_id
        else ""
    )
    raise Pause(
        "model",
        f"A content filter refused the request for {what} ({error.said}). A resume sends the same "
        f"text. {redo}To reword a goal, a task, a result or a --tell, edit "
        f"{name}.json. Or resume with another --model or --provider.",
    ) from None
