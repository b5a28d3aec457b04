package link

import (
	"encoding/binary"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Soft-iWARP ends a connection whose READ of no bytes finds the responder sending: it checks the
// last request's memory in its place. So there each end has a beacon, one byte of zero that the
// peer reads instead. A probe's payload starts with its address and key, or with zeros.
type beacon struct {
	own *verbs.Region
	// sink takes the peer's byte.
	sink     []byte
	peerAddr uint64
	peerKey  uint32
}

const (
	// beaconSize is for the beacon and the sink, and keeps what follows them aligned.
	beaconSize     = 64
	beaconNameSize = 12
)

func (l *Link) initBeacon(mem []byte) {
	if l.limits.IWARP && l.limits.KernelDriven {
		mem[0], l.beacon.sink = 0, mem[1:2]
		l.beacon.own, _ = l.pool.Pin(l.dev, mem[:1], verbs.RemoteRead) // or else both ends make do with empty READs
	}
}

func (b *beacon) name() []byte {
	name := make([]byte, beaconNameSize)
	if b.own != nil {
		binary.LittleEndian.PutUint64(name, verbs.Address(b.own.Mem))
		binary.LittleEndian.PutUint32(name[8:], b.own.RKey)
	}
	return name
}

func (b *beacon) learn(probe []byte) {
	if len(probe) >= beaconNameSize {
		b.peerAddr, b.peerKey = binary.LittleEndian.Uint64(probe), binary.LittleEndian.Uint32(probe[8:])
	}
}
