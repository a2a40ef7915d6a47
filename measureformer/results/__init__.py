"""Reports and their claims, as JSON, figures and an HTML page."""

from measureformer.results._claim import Claim
from measureformer.results._claim import alarm as alarm
from measureformer.results._claim import guarantee as guarantee
from measureformer.results._claim import self_check as self_check
from measureformer.results._report import Report
from measureformer.results._sections import Section, Table
from measureformer.results._sections import show as show
from measureformer.results._sections import show_log as show_log

__all__ = ["Claim", "Report", "Section", "Table"]
