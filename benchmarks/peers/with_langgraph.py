"""LangGraph, tuned: messages in a delta channel, and the last 20 of them in each request."""

from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph.message import _messages_delta_reducer
from work import work

CHANNEL = DeltaChannel(_messages_delta_reducer, snapshot_frequency=5000)
RUN = {"configurable": {"thread_id": "the-run"}, "recursion_limit": 10**6}


class State(AgentState):
    messages: Annotated[list, CHANNEL]


@wrap_model_call
def recent_only(request, send):
    goal, *rest = request.messages
    return send(request.override(messages=[goal, *rest[-20:]]))


with SqliteSaver.from_conn_string("store/graph.sqlite") as store:
    model = ChatOpenAI(model="m", api_key="none", use_responses_api=False)
    graph = create_agent(
        model, [work], middleware=[recent_only], state_schema=State, checkpointer=store
    )
    is_new = store.get_tuple(RUN) is None
    graph.invoke({"messages": [("user", "Work.")]} if is_new else None, RUN, durability="sync")
