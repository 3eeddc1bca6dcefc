from replayer.core.options import Given
from replayer.runners.options import LOAD
from replayer.runners.settings import scenario_and_target
from replayer.workload.clients import read_files
from replayer.workload.compose import compose


def composed(workload, **options):
    """The whole Plan, of which `replayer.compose` shows only the rows."""
    scenario, target = scenario_and_target(workload, Given(LOAD, options))
    return compose(scenario, read_files(scenario), target.context_tokens)
