//! The halves of a [`TcpStream`], with the methods of those in [`tokio::net::tcp`].

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use ::tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};
use bytes::BufMut;

use super::TcpStream;

/// The reading half from [`TcpStream::split`].
#[derive(Debug)]
pub struct ReadHalf<'a>(pub(super) &'a TcpStream);

/// The writing half from [`TcpStream::split`].
#[derive(Debug)]
pub struct WriteHalf<'a>(pub(super) &'a TcpStream);

/// The reading half from [`TcpStream::into_split`].
#[derive(Debug)]
pub struct OwnedReadHalf(Arc<TcpStream>);

/// The writing half from [`TcpStream::into_split`]. Dropping it ends the stream's output.
#[derive(Debug)]
pub struct OwnedWriteHalf(Arc<TcpStream>, EndOnDrop);

#[derive(Debug)]
struct EndOnDrop(Option<Arc<TcpStream>>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        let _ = self.0.as_deref().map(TcpStream::end_output);
    }
}

/// Two halves that were not of one stream.
#[derive(Debug, thiserror::Error)]
#[error("tried to reunite halves that are not from the same socket")]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

pub(super) fn split_owned(stream: TcpStream) -> (OwnedReadHalf, OwnedWriteHalf) {
    let stream = Arc::new(stream);
    let writer = OwnedWriteHalf(stream.clone(), EndOnDrop(Some(stream.clone())));
    (OwnedReadHalf(stream), writer)
}

impl OwnedReadHalf {
    /// Puts the stream together again.
    pub fn reunite(self, other: OwnedWriteHalf) -> Result<TcpStream, ReuniteError> {
        if !Arc::ptr_eq(&self.0, &other.0) {
            return Err(ReuniteError(self, other));
        }
        other.forget();
        Ok(Arc::into_inner(self.0).expect("a stream has only two halves"))
    }
}

impl OwnedWriteHalf {
    /// Puts the stream together again.
    pub fn reunite(self, other: OwnedReadHalf) -> Result<TcpStream, ReuniteError> {
        other.reunite(self)
    }

    /// Drops this half without ending the stream's output.
    pub fn forget(mut self) {
        self.1.0 = None;
    }
}

/// Gives each half the stream's methods of these names.
macro_rules! share {
    ($($half:ty),+: $methods:tt) => {$(share!(@for $half: $methods);)+};
    (@for $half:ty: {$(
        $(#[$wait:ident])? [$($signature:tt)+] $name:ident $(<$generic:ident: $bound:ident>)?
            ($($argument:ident: $kind:ty),*) -> $result:ty;
    )*}) => {
        impl $half {$(
            #[doc = concat!("See [`TcpStream::", stringify!($name), "`].")]
            pub $($signature)+ $name $(<$generic: $bound>)? (&self $(, $argument: $kind)*) -> $result {
                self.0.$name($($argument),*)$(.$wait)?
            }
        )*}
    };
}

share!(ReadHalf<'_>, WriteHalf<'_>, OwnedReadHalf, OwnedWriteHalf: {
    [fn] local_addr() -> io::Result<SocketAddr>;
    [fn] peer_addr() -> io::Result<SocketAddr>;
    #[await] [async fn] ready(interest: Interest) -> io::Result<Ready>;
});

share!(ReadHalf<'_>, OwnedReadHalf: {
    #[await] [async fn] readable() -> io::Result<()>;
    #[await] [async fn] peek(buffer: &mut [u8]) -> io::Result<usize>;
    [fn] poll_peek(context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<usize>>;
    [fn] try_read(buffer: &mut [u8]) -> io::Result<usize>;
    [fn] try_read_buf<B: BufMut>(buffer: &mut B) -> io::Result<usize>;
    [fn] try_read_vectored(buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize>;
});

share!(WriteHalf<'_>, OwnedWriteHalf: {
    #[await] [async fn] writable() -> io::Result<()>;
    [fn] try_write(data: &[u8]) -> io::Result<usize>;
    [fn] try_write_vectored(data: &[IoSlice<'_>]) -> io::Result<usize>;
});

macro_rules! as_stream {
    ($($half:ty),*) => {$(
        impl AsRef<TcpStream> for $half {
            fn as_ref(&self) -> &TcpStream {
                &self.0
            }
        }
    )*};
}

macro_rules! async_read {
    ($($type:ty),*) => {$(
        impl AsyncRead for $type {
            fn poll_read(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                buffer: &mut ReadBuf<'_>,
            ) -> Poll<io::Result<()>> {
                (*self).as_ref().poll_input(context, buffer)
            }
        }
    )*};
}

macro_rules! async_write {
    ($($type:ty),*) => {$(
        impl AsyncWrite for $type {
            fn poll_write(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                data: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(context, &[IoSlice::new(data)])
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
                data: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                (*self).as_ref().poll_output(context, data)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready((*self).as_ref().end_output())
            }
        }
    )*};
}

as_stream!(ReadHalf<'_>, WriteHalf<'_>, OwnedReadHalf, OwnedWriteHalf);
async_read!(TcpStream, ReadHalf<'_>, OwnedReadHalf);
async_write!(TcpStream, WriteHalf<'_>, OwnedWriteHalf);
