package config

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"unicode"
)

// A value is the text of an environment variable, without the spaces and quotes
// around it. Files of settings often keep those.
type value string

func lookUp(name string) value { return value(strings.Trim(os.Getenv(name), " \t\r\n\"'")) }

// word returns v in lower case and with no spaces.
func (v value) word() string { return strings.ToLower(strings.Join(strings.Fields(string(v)), "")) }

// boolean reads the usual spellings of yes and no.
func (v value) boolean() (yes, ok bool) {
	switch v.word() {
	case "1", "t", "true", "y", "yes", "on", "enable", "enabled":
		return true, true
	case "0", "f", "false", "n", "no", "off", "disable", "disabled", "none":
		return false, true
	}
	return false, false
}

// isOff is for a variable that takes numbers, where 0 is just that.
func (v value) isOff() bool {
	on, ok := v.boolean()
	return ok && !on && v != "0"
}

// allOrNone reads a list that is given as one word.
func (v value) allOrNone() (all, ok bool) {
	switch v.word() {
	case "all", "any", "auto", "*":
		return true, true
	}
	return v.boolean()
}

// mebibytes returns a number of MiB in bytes.
func (v value) mebibytes() (bytes int64, ok bool) {
	mib, err := strconv.ParseUint(strings.TrimSuffix(v.word(), "mib"), 10, 32)
	return int64(mib) << 20, err == nil
}

// items returns the parts of a list in lower case. Commas or spaces part them, and
// a range may have spaces around its dash.
func (v value) items() []string {
	ends := strings.Split(strings.ToLower(string(v)), "-")
	for i := range ends {
		ends[i] = strings.TrimSpace(ends[i])
	}
	items := strings.FieldsFunc(strings.Join(ends, "-"), func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	if len(items) == 0 {
		return []string{string(v)} // only commas, which no list takes
	}
	return items
}

// Switch reads a variable that is on or off. It is off if it is not set.
func Switch(name string) (on, set bool, err error) {
	v := lookUp(name)
	if on, set = v.boolean(); !set && v != "" {
		return false, false, fmt.Errorf("%s is %q: use on or off", name, v)
	}
	return on, set, nil
}
