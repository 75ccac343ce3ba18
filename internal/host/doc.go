// Package host reports facts about this host: its routes, sockets, namespaces,
// users, limits and adapters' interfaces. None of it needs privilege.
package host
