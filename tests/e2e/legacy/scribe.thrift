// The one call that a Scribe server needs to take events.
struct Entry { 1: binary category, 2: binary message }
service Receiver { i32 Log(1: list<Entry> entries) }
