//! TCP and UDP sockets with the API of std::net, served in userspace through usnetd.
