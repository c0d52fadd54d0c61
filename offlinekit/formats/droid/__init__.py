from offlinekit.formats.common.probe import Probe


def detect(probe: Probe) -> bool:
    return False
