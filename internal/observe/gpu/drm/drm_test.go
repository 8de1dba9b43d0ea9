package drm

import (
	"testing"

	"github.com/quench-run/quench/internal/skips"
)

func TestInfoCaptures(t *testing.T) {
	for name, want := range map[string]struct {
		client string
		bytes  int64
	}{
		"fdinfo-amdgpu.txt": {"0000:08:00.0#217", 2068 << 10},
		"fdinfo-xe.txt":     {"0000:03:00.0#3", 23992 << 10},
	} {
		if client, bytes := ParseInfo(skips.Capture(t, "gpu/drm/"+name)); client != want.client || bytes != want.bytes {
			t.Errorf("%s: got %s, %d", name, client, bytes)
		}
	}
}

func TestOnlyDeviceMemoryCountsAndOnlyOnce(t *testing.T) {
	const info = "drm-client-id:\t1\ndrm-total-local0:\t9 MiB\ndrm-resident-local0:\t2 MiB\ndrm-resident-local1:\t512\n" +
		"drm-resident-system0:\t7 MiB\ndrm-total-cycles-rcs:\t99\n"
	if _, bytes := ParseInfo([]byte(info)); bytes != 2<<20+512 {
		t.Errorf("got %d", bytes)
	}
}

func FuzzInfo(f *testing.F) {
	f.Add([]byte("drm-client-id: 1\ndrm-memory-vram: 4611686018427387903\ndrm-memory-vram1: 4611686018427387903 MiB\n"))
	f.Fuzz(func(t *testing.T, info []byte) {
		if client, bytes := ParseInfo(info); bytes < 0 || client == "" && bytes != 0 {
			t.Errorf("got %q, %d", client, bytes)
		}
	})
}
