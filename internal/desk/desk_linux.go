package desk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/limits"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/ring"
	"github.com/sluice-rdma/sluice/internal/wire"
)

const (
	// maxCalls is how many a desk serves at once, and requestWait how long each has for its request.
	maxCalls    = 32
	requestWait = 2 * time.Second
)

func name(role wire.Role, port uint16, slot int) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: fmt.Sprintf("@sluice/%d/%c/%d/%d", wire.Version, role, port, slot)}
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return fd, os.NewSyscallError("socket", err)
}

// A Desk takes calls until Close.
type Desk struct {
	Slot uint8
	file *os.File
}

// Open takes a slot. serve gets each call with its request, on a goroutine of its own.
func Open(role wire.Role, port uint16, serve func(*Call, Request)) (*Desk, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	slot := 0
	for err = unix.Bind(fd, name(role, port, slot)); err == unix.EADDRINUSE && slot < Slots-1; {
		slot++
		err = unix.Bind(fd, name(role, port, slot))
	}
	err = cmp.Or(err, unix.Listen(fd, unix.SOMAXCONN))
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("no Unix socket for port %d, of which %d processes can have one: %w", port, Slots, err)
	}
	d := &Desk{uint8(slot), os.NewFile(uintptr(fd), "desk")}
	go d.run(serve)
	return d, nil
}

// Close frees the slot. Calls that are under way go on.
func (d *Desk) Close() { _ = d.file.Close() }

func (d *Desk) run(serve func(*Call, Request)) {
	raw, _ := d.file.SyscallConn() // which fails only for a nil file
	places := make(chan struct{}, maxCalls)
	for {
		var fd int
		var err error
		places <- struct{}{}
		if raw.Read(func(listener uintptr) bool {
			fd, _, err = unix.Accept4(int(listener), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return err != unix.EAGAIN
		}) != nil {
			return
		}
		go func() {
			defer func() { <-places }()
			if err != nil { // the process is out of descriptors
				time.Sleep(time.Second)
				return
			}
			c := newCall(fd)
			defer c.Close()
			_ = c.file.SetDeadline(time.Now().Add(requestWait))
			var request [requestSize]byte
			if c.receive(request[:]) == nil {
				serve(c, parseRequest(&request))
			}
		}()
	}
}

// A Call is one exchange, from either end.
type Call struct {
	// UID is the user at the other end, or -1 if the kernel cannot tell that from others.
	UID int
	// PID is the process there, or zero if that is in another namespace.
	PID int
	// Slot is that of the desk that Dial has reached.
	Slot    int
	file    *os.File
	raw     syscall.RawConn
	segment int
}

func newCall(fd int) *Call {
	c := &Call{UID: -1, file: os.NewFile(uintptr(fd), "call"), segment: -1}
	c.raw, _ = c.file.SyscallConn() // which fails only for a nil file
	if cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
		c.UID, c.PID = Mapped(int(cred.Uid)), int(cred.Pid)
	}
	return c
}

// unmapped is the user that all without a mapping appear as, or -1 where every user has one.
var unmapped = sync.OnceValue(func() int {
	text, _ := os.ReadFile("/proc/self/uid_map")
	if f := strings.Fields(string(text)); len(f) == 3 && f[2] == fmt.Sprint(uint32(math.MaxUint32)) {
		return -1
	}
	return int(limits.Number("/proc/sys/kernel/overflowuid", 65534))
})

// Mapped returns uid, or -1 if in this user namespace it could stand for anybody.
func Mapped(uid int) int {
	if uid == unmapped() {
		return -1
	}
	return uid
}

// Dial calls the first desk among the slots from first to last. Without one it returns ErrNobody.
func Dial(role wire.Role, port uint16, first, last int) (*Call, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	for slot := first; slot <= last; slot++ {
		if unix.Connect(fd, name(role, port, slot)) == nil { // one that is full refuses, and never makes this wait
			c := newCall(fd)
			c.Slot = slot
			return c, nil
		}
	}
	_ = unix.Close(fd)
	return nil, ErrNobody
}

// Close ends the call, but not a ring that was made of it.
func (c *Call) Close() {
	_ = c.file.Close()
	if c.segment >= 0 {
		_ = unix.Close(c.segment)
	}
}

// Ask sends a request, with a new segment if its verb takes one, and waits for the answer.
func (c *Call) Ask(ctx context.Context, r Request) (_ Answer, err error) {
	var rights []byte
	if r.Verb == Introduce || r.Verb == Join {
		c.segment, err = ring.NewSegment()
		if err != nil {
			return Answer{}, err
		}
		rights = unix.UnixRights(c.segment)
	}
	defer context.AfterFunc(ctx, func() { _ = c.file.SetDeadline(time.Unix(1, 0)) })()
	var answer [answerSize]byte
	err = c.send(r.encode(), rights)
	if err == nil {
		err = c.receive(answer[:])
	}
	switch {
	case errors.Is(err, unix.EPIPE), errors.Is(err, unix.ECONNRESET):
		err = ErrUnheard
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = fmt.Errorf("%w: the peer did not answer on its Unix socket; its process may be stalled", syscall.ETIMEDOUT)
	}
	return Answer{answer[0], wire.Digest(answer[1:])}, err
}

// Reply answers a request.
func (c *Call) Reply(a Answer) { _ = c.send(append([]byte{a.Refusal}, a.Proof[:]...), nil) } // the caller may have given up

// send needs no wait, since a new socket has room for a message.
func (c *Call) send(b, rights []byte) (err error) {
	_ = c.raw.Control(func(fd uintptr) { err = unix.Sendmsg(int(fd), b, rights, nil, unix.MSG_NOSIGNAL) })
	return os.NewSyscallError("sendmsg", err)
}

// receive fills b from one message, and keeps a descriptor that comes with a request.
func (c *Call) receive(b []byte) (err error) {
	var n, controlSize int
	control := make([]byte, unix.CmsgSpace(4))
	waitErr := c.raw.Read(func(fd uintptr) bool {
		n, controlSize, _, _, err = unix.Recvmsg(int(fd), b, control, unix.MSG_CMSG_CLOEXEC)
		return err != unix.EAGAIN
	})
	if err := cmp.Or(waitErr, err); err != nil {
		return err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlSize]) // the kernel wrote it
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			if c.segment < 0 {
				c.segment = fd
			} else {
				_ = unix.Close(fd)
			}
		}
	}
	if n < len(b) {
		return fmt.Errorf("%w: the peer hung up on its Unix socket (%w)", syscall.ECONNREFUSED, io.ErrUnexpectedEOF)
	}
	return nil
}

// Ring makes a path of the call and its segment.
func (c *Call) Ring(dialer bool) (path.Path, error) {
	var socket int
	var err error
	_ = c.raw.Control(func(fd uintptr) { socket, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	r, err := ring.New(socket, c.segment, dialer)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// Admit says why the process should have no further ring, or returns nil.
func Admit() error { return ring.Admit() }
