"""The DICOM listener: association policy, C-ECHO, and C-STORE to a synced file and a database row."""
