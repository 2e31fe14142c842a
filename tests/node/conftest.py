import pytest

from tests.node.job import Job


@pytest.fixture(scope="module")
def lasting_job():
    with Job(3) as job:
        yield job


@pytest.fixture
def trio(lasting_job, request):
    """Three ranks on a new segment. Their processes serve the next test too, unless this one failed or ended one."""
    failures = request.session.testsfailed
    lasting_job.attach()
    yield lasting_job
    lasting_job.replace_ranks(everyone=request.session.testsfailed > failures)
