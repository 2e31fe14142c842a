from .api import Api

_api: Api
absent = _api.absent
allgather = _api.allgather
convert = _api.convert
describe = _api.describe
fuse = _api.fuse
masked = _api.masked
merge_running_stats = _api.merge_running_stats
moments = _api.moments
recalibrate = _api.recalibrate
revert = _api.revert
timings = _api.timings
unsynced = _api.unsynced
until_all_done = _api.until_all_done
