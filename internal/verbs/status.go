package verbs

import "strconv"

// Status is the outcome of a work request, numbered as libibverbs does.
type Status uint8

// The statuses that an RC queue pair can give.
const (
	Success           Status = 0
	LocalLengthError  Status = 1
	LocalQPError      Status = 2
	LocalProtection   Status = 4
	Flushed           Status = 5
	BindError         Status = 6
	BadResponse       Status = 7
	LocalAccessError  Status = 8
	RemoteInvalid     Status = 9
	RemoteAccessError Status = 10
	RemoteOpError     Status = 11
	RetryExceeded     Status = 12
	RNRRetryExceeded  Status = 13
	FatalError        Status = 19
	ResponseTimeout   Status = 20
	GeneralError      Status = 21
)

const (
	deviceFault = "the device or its driver failed; see the kernel log"
	peerGone    = "the peer's host or process is gone, or the path to it drops packets; check the link, and that both ends and the switches agree on the MTU"
)

var statuses = map[Status]struct{ name, cause string }{
	Success:           {"success", ""},
	LocalLengthError:  {"local length error", "the peer sent a message larger than its credit allowed"},
	LocalQPError:      {"local QP operation error", deviceFault},
	LocalProtection:   {"local protection error", "a buffer was unmapped or deregistered while in use"},
	Flushed:           {"flushed", "the peer disconnected or the link was lost"},
	BindError:         {"memory window bind error", deviceFault},
	BadResponse:       {"bad response", "the peer's RDMA stack gave an answer that this one does not expect"},
	LocalAccessError:  {"local access error", "the peer tried to reach memory that was not exposed to it"},
	RemoteInvalid:     {"remote invalid request", "the message did not fit the peer's buffer, or the two stacks disagree on the READ depth"},
	RemoteAccessError: {"remote access error", "the peer has not exposed that range to this connection, or has revoked it"},
	RemoteOpError:     {"remote operation error", "the peer's device failed; see its kernel log"},
	RetryExceeded:     {"retry exceeded", peerGone},
	RNRRetryExceeded:  {"receiver not ready", "the peer granted a credit without posting a receive"},
	FatalError:        {"fatal error", deviceFault},
	ResponseTimeout:   {"response timeout", peerGone},
	GeneralError:      {"general error", deviceFault},
}

func (s Status) String() string {
	if t, ok := statuses[s]; ok {
		return t.name
	}
	return "status " + strconv.Itoa(int(s))
}

// LikelyCause says what usually lies behind a failure of op with this status.
func (s Status) LikelyCause(op Op) string {
	if s == RetryExceeded && op == OpRead {
		return "if sends work, the peer's stack serves fewer READs than it agreed to, or large packets are dropped; otherwise " + peerGone
	}
	if s == RNRRetryExceeded && op == OpRead { // which needs no receive
		return "the peer's Soft-RoCE could not send the answer; check its link and its MTU"
	}
	if t, ok := statuses[s]; ok {
		return t.cause
	}
	return deviceFault
}
