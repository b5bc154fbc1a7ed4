import pytest

from joulebook.core.settings.feedback import Feedback
from joulebook.managers.slurm.levers import scheduler_setup

SOUND = {
    "prioritytype": "priority/multifactor",
    "prioritysitefactorplugin": "(null)",
    "priorityweightfairshare": "0",
    "priorityweightage": "10000",
    "accountingstorageenforce": "associations,limits,qos",
}


def remarks(table=None, **changed):
    setup = scheduler_setup(SOUND | changed, table or Feedback())
    return [one for one in (setup.no_site_factor, setup.no_job_limit, *setup.advice) if one]


def test_sound_settings_draw_no_remark():
    assert remarks() == []


@pytest.mark.parametrize(
    ("changed", "fix"),
    [
        ({"prioritytype": "priority/basic", "priorityweightage": "0"}, "PriorityType=priority/multifactor"),
        ({"prioritysitefactorplugin": "site_factor/mine"}, "Remove PrioritySiteFactorPlugin"),
        ({"accountingstorageenforce": "associations"}, "Add limits"),
        ({"priorityweightfairshare": "5000"}, "PriorityWeightFairshare=0 in slurm.conf, and site_factor_max = 5000"),
        ({"priorityweightage": "9999"}, "set PriorityWeightAge to 10000"),
    ],
)
def test_each_trap_is_named_with_its_fix(changed, fix):
    [remark] = remarks(**changed)
    assert fix in remark


def test_weights_do_not_matter_where_no_priority_is_set():
    assert remarks(Feedback(site_factor=False), priorityweightfairshare="5000") == []
