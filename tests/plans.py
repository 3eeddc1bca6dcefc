from replayer.runners.settings import LoadOptions, settings
from replayer.workload.clients import read_files
from replayer.workload.compose import compose


def composed(workload, **options):
    """The whole Plan, of which `replayer.compose` shows only the rows."""
    scenario, target = settings(workload, options, LoadOptions)
    return compose(scenario, read_files(scenario), target.context_tokens)
