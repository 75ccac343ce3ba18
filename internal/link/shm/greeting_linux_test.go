package shm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
)

func TestListenerPicksTheNewestCommonLayout(t *testing.T) {
	require.Equal(t, "sdpm\x01\x02\x03\x00"+string(make([]byte, 32)), string(appendGreeting(nil, Route{}, 3)))
	for greeting, welcome := range map[string]string{
		"sdpm\x01\x01\x00": "sdpm\x01\x00\x01\x00", // a released dialer
		"sdpm\x01\x02\x03": "sdpm\x02\x00\x01\x04",
		"sdpm\x02\x09\x00": "sdpm\x02\x00\x01\x04",
		"sdpm\x03\x09\x01": "sdpm\x01\x01\x00\x00",
		"sdpm\x00\x00\x01": "sdpm\x01\x01\x00\x00",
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

func TestDialerTakesEitherLayout(t *testing.T) {
	for welcome, want := range map[string]terms{
		"sdpm\x01\x00\x00\x00": {1, [2]int{1, 1}}, // a released listener
		"sdpm\x02\x00\x00\x04": {2, [2]int{3, 4}},
		"sdpm\x02\x00\x00\x00": {2, [2]int{3, 1}},
	} {
		agreed, _, err := parseWelcome((*[welcomeLen]byte)([]byte(welcome)), 3)
		require.NoError(t, err)
		require.Equal(t, want, agreed)
	}
	_, _, err := parseWelcome((*[welcomeLen]byte)([]byte("sdpm\x03\x00\x00\x00")), 3)
	require.ErrorIs(t, err, config.RefusedVersion)
}
