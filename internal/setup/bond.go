package setup

import (
	"encoding/binary"

	"github.com/sluice-rdma/sluice/internal/tie"
)

// The feature bits of a hello. Unknown ones are ignored.
const (
	featureWills = 1 << iota
	featureTie
	featureTieOnly
	featureJoin
)

// A BondKind says how a path is to be joined to a TCP connection.
type BondKind uint8

const (
	// Untied is a path that stands alone.
	Untied BondKind = iota
	// Tie announces a TCP connection. A listener that has no TCP port answers Untied.
	Tie
	// TieOnly is a Tie that such a listener must refuse. The answer is a Tie.
	TieOnly
	// Join is a path for a TCP connection that exists.
	Join
)

// A Bond is what a hello says about that TCP connection.
type Bond struct {
	Kind BondKind
	// Port is the dialer's TCP port, in a request for a tie.
	Port uint16
	// ID and Epoch are those of a Join.
	ID    tie.ID
	Epoch uint32
	// Digest is the hash of the secret in a request for a tie, and the sender's proof in a Join.
	Digest tie.Digest
}

const tieSize, joinSize = 18, 28

func (o Offer) features() (bits uint32) {
	if o.Wills {
		bits = featureWills
	}
	return bits | [...]uint32{Tie: featureTie, TieOnly: featureTie | featureTieOnly, Join: featureJoin}[o.Bond.Kind]
}

func (bond Bond) append(b []byte) []byte {
	switch bond.Kind {
	case Untied:
		return b
	case Join:
		b = binary.LittleEndian.AppendUint32(append(b, bond.ID[:]...), bond.Epoch)
	default:
		b = binary.LittleEndian.AppendUint16(b, bond.Port)
	}
	return append(b, bond.Digest[:]...)
}

// parseBond takes a bit whose fields are missing for one that it does not know.
func parseBond(features uint32, b []byte) Bond {
	switch {
	case features&featureJoin != 0 && len(b) >= joinSize:
		return Bond{Kind: Join, ID: tie.ID(b), Epoch: binary.LittleEndian.Uint32(b[8:]), Digest: tie.Digest(b[12:])}
	case features&featureTie == 0 || len(b) < tieSize:
		return Bond{}
	}
	bond := Bond{Kind: Tie, Port: binary.LittleEndian.Uint16(b), Digest: tie.Digest(b[2:])}
	if features&featureTieOnly != 0 {
		bond.Kind = TieOnly
	}
	return bond
}
