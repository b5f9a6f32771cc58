"""Classifies Spark and Hadoop exceptions, by their text, as bad input or as failures that a retry can cure."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from spark_bw.errors import InputError, SequenceError

_TRANSIENT_FAILURE = re.compile(
    r"\b(\w*(Connect|Socket|Timeout|UnknownHost|NoRouteToHost|NoHttpResponse|Standby|SafeMode|Retriable|BlockMissing"
    r"|SdkClient|AWSClientIO|AWSServiceThrottled|AWSStatus500|AWSNoResponse|FetchFailed)Exception|OutOfMemoryError)\b"
    r"|Connection (refused|reset)|timed out|Could not obtain block|Status Code: 5\d\d|ExecutorLostFailure"
    r"|StatusCode\.(UNAVAILABLE|DEADLINE_EXCEEDED)"
)
_ERRNO_BY_PATTERN = {
    r"FileNotFoundException|NoSuchFileException|PATH_NOT_FOUND|UnknownStoreException": errno.ENOENT,
    r"AccessControlException|AccessDeniedException": errno.EACCES,
    r"ParentNotDirectoryException|FileAlreadyExistsException": errno.ENOTDIR,
    r"(UnsupportedFileSystem|ClassNotFound|IllegalArgument|InvalidPath)Exception": errno.EINVAL,
}


def is_transient(message: str) -> bool:
    """Returns whether an exception's text shows an outage. Stack frames, which are indented, do not count."""
    return any(_TRANSIENT_FAILURE.search(line) for line in message.splitlines() if not line.startswith("\t"))


def convert_storage_error(message: str) -> OSError:
    """Returns the OSError for a Java exception's class name and message. Only a bad path gets an errno."""
    codes = [code for pattern, code in _ERRNO_BY_PATTERN.items() if re.search(pattern, message)]
    summary = re.sub(r"^[\w.$]+: ", "", message.strip().partition("\n")[0]).rstrip(".")
    return OSError(codes[0], summary) if codes and not is_transient(message) else OSError(summary)


@contextmanager
def unwrap_executor_errors() -> Iterator[None]:
    """Raises the input error that an executor raised, instead of the Spark exception that wraps it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        message = str(error)
        if match := re.search(r"spark_bw\.errors\.SequenceError: sequence at index (\d+): (.*)", message):
            raise SequenceError(int(match[1]), match[2]) from None
        if match := re.search(r"(?:spark_bw\.errors\.InputError:|\[spark_bw\]) (.*)", message):
            raise InputError(match[1]) from None
        read_failure = r"FAILED_READ_FILE.*?reading file (\S+?)\.? |Could not read footer for file.*?(\w+:/\S+)"
        if (match := re.search(read_failure, message)) and not is_transient(message):
            root_cause = "".join(re.findall(r"^Caused by: [\w.$]+: (.*)", message, re.MULTILINE)[-1:])
            path = match[1] or match[2]
            raise InputError(f"{path} is damaged, or not in the format of the others. {root_cause}") from None
        raise
