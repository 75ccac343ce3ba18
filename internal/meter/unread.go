package meter

// Unread returns the bytes that have arrived on an *sdp.Conn and have not been
// read. Package sdp sets it, since that package may export no new name.
var Unread = func(any) int { return 0 }
