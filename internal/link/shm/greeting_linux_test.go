package shm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
)

func TestListenerTakesOnlyItsOwnLayout(t *testing.T) {
	require.Equal(t, "sdpm\x03\x03\x03\x00"+string(make([]byte, 32)), string(appendGreeting(nil, Route{}, 3)))
	for greeting, welcome := range map[string]string{
		"sdpm\x01\x02\x00": "sdpm\x03\x01\x00\x00",
		"sdpm\x01\x03\x03": "sdpm\x03\x00\x01\x04",
		"sdpm\x03\x09\x00": "sdpm\x03\x00\x01\x04",
		"sdpm\x04\x09\x01": "sdpm\x03\x01\x00\x00",
		"sdpm\x00\x00\x01": "sdpm\x03\x01\x00\x00",
	} {
		var b [greetingLen]byte
		copy(b[:], greeting)
		_, agreed, refusal := parseGreeting(&b, 4)
		answer := appendWelcome(nil, agreed, true)
		if refusal != 0 {
			answer = appendRefusal(nil, refusal)
		}
		require.Equal(t, welcome, string(answer), "%q", greeting)
	}
}

func TestDialerTakesOnlyItsOwnLayout(t *testing.T) {
	for welcome, want := range map[string]terms{
		"sdpm\x03\x00\x00\x04": {[2]int{3, 4}},
		"sdpm\x03\x00\x00\x00": {[2]int{3, 1}},
	} {
		agreed, _, err := parseWelcome((*[welcomeLen]byte)([]byte(welcome)), 3)
		require.NoError(t, err)
		require.Equal(t, want, agreed)
	}
	for welcome, want := range map[string]string{
		"sdpm\x01\x01\x00\x00": "layouts from 1, but not this end's 3",
		"sdpm\x09\x00\x00\x00": "layouts from 9, but not this end's 3",
	} {
		_, _, err := parseWelcome((*[welcomeLen]byte)([]byte(welcome)), 3)
		require.ErrorIs(t, err, config.RefusedVersion)
		require.ErrorContains(t, err, want)
	}
}
