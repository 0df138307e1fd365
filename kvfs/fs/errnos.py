"""The one table from errors to errnos."""

import errno
import logging

from kvfs import errors

_ERRNOS: dict[type, int] = {
    errors.BadInput: errno.EINVAL,
    errors.TooLong: errno.EMSGSIZE,
    errors.TooLarge: errno.EFBIG,
    errors.OverQuota: errno.EDQUOT,
    errors.Busy: errno.EBUSY,
    errors.Overloaded: errno.EAGAIN,
    errors.Stopped: errno.ECANCELED,
    errors.Failed: errno.EIO,
    errors.CannotStart: errno.EIO,
}


def errno_for(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    if (code := errors.look_up(_ERRNOS, error)) is None:
        logging.error("a filesystem call failed", exc_info=error)
    return code or errno.EIO
