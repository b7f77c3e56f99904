"""A program may want to tell these events apart. Any other is an `Event` with its `type`."""

from agent.state.events import Answered as Answered
from agent.state.events import ApprovalAsked as ApprovalAsked
from agent.state.events import CallAbandoned as CallAbandoned
from agent.state.events import CallFinished as CallFinished
from agent.state.events import CallStarted as CallStarted
from agent.state.events import Checked as Checked
from agent.state.events import CutOff as CutOff
from agent.state.events import CycleEnded as CycleEnded
from agent.state.events import CycleStarted as CycleStarted
from agent.state.events import Event as Event
from agent.state.events import FindingStored as FindingStored
from agent.state.events import JobStarted as JobStarted
from agent.state.events import Notice as Notice
from agent.state.events import Notified as Notified
from agent.state.events import Planned as Planned
from agent.state.events import Replied as Replied
from agent.state.events import RunStarted as RunStarted
from agent.state.events import Stopped as Stopped
from agent.state.events import TaskAdded as TaskAdded
from agent.state.events import TaskFinished as TaskFinished
from agent.state.events import TaskRetried as TaskRetried
from agent.state.events import TaskStarted as TaskStarted
from agent.state.events import Told as Told
