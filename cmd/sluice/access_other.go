//go:build !unix

package main

import "errors"

// mayUse always fails, because only Linux has RDMA device nodes.
func mayUse(string) error { return errors.ErrUnsupported }
